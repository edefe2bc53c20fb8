"""CUT (Park et al., ECCV 2020), which makes the paper's fake views offline: `python -m ssrt.cut`."""
