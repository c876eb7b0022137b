"""What the methods that train all of a model's weights share."""
