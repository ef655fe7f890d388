"""Train or evaluate a model: python train.py fit --config seamfix.yaml"""

from splatwear.cli.main import main

if __name__ == "__main__":
    main()
