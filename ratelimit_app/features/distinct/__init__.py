"""`distinct`: an outcome that repeats an earlier one is not counted again."""
