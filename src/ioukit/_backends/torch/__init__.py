"""The back end for torch tensors."""
