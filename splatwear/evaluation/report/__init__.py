"""The HTML report and the user study."""
