"""From files to packed batches. NumPy only: nothing here imports JAX.

loader/    `Loader`, the trainer's way in: mixes, shuffles and packs sources, and resumes
prepare/   `k3train prepare`: curates and tokenises files into a token store
images/    sources whose documents have images
sources/   tokens by position: in memory, in a token store or in Megatron's files
formats/   finds a data set's files, and reads their records
batch.py   `Batch`, and packing tokens into one
"""
