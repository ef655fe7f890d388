"""Run a paper's evaluation: python evaluate.py avatarmix|avatarvton --out DIRECTORY"""

import sys

from splatwear.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
