"""Many devices behind the interface of one judge: the GPUs of this machine, or those of a Ray cluster."""
