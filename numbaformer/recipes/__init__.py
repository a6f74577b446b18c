"""What a run does with few labelled rows before its first step: from a model and examples to a model."""
