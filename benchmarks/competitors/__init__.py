"""The functions that run cuvee and each competing library. They import a library only when they run."""
