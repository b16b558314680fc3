"""Extraction: enumerates fused kernels over the e-graph, and selects the cheapest set by a cost model."""
