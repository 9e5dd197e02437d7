"""XcalableMP's model: nodes, templates, distributed arrays and what acts on them."""
