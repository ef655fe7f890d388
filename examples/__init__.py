"""Extensions that plug into Splatwear through `class_path`, as code in your own package would."""
