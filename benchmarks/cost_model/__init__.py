"""The data and the scripts with which the GPU's cost model is fitted."""
