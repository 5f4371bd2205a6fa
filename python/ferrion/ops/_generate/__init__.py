"""Has a language model write kernels, and mend them from the results of their tests."""
