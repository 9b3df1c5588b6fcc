"""The inner loops: rows and a density in, scores and moments out.

The modules in this folder are plain Python, and other packages import only them. Those in
`compiled` need Numba, and are imported when the first large job calls for them.
"""
