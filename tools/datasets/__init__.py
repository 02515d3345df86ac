"""Data sets that the command line reads: folders of images, and files of text.

Pillow and the tokenizers library are imported only when they are used.
"""
