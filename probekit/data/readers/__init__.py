"""Readers of the files in which users keep sequences, texts, labels and activations.

`tables.py` opens any format as a table. `sequence_files.py`, `label_files.py` and `text_files.py`
each take what they need from one. `plausibility.py` then refuses sequences that look misread.
"""
