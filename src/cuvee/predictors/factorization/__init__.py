"""The joint factorization of IDs and features: one model, several solvers."""
