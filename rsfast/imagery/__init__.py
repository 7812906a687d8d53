"""The one way in: every pixel is read into an `Image`, and `fit` brings that to a dataset or a model."""
