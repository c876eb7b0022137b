# A tiny Llama learns Python's reference manual. The text is the Python Software Foundation's, from your own Python.
pipelines:
  manual:
    method: pretrain
    model: {preset: tiny}  # and a BPE, which is trained on the training side
    data:
      source: examples/manual.txt
    train:
      epochs: 12
      batch_size: 16
