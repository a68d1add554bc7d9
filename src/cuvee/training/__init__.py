"""The trainer: fold strategies, out-of-fold estimates, model selection and executors."""
