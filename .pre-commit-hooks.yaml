- id: nanhunt-audit
  name: nanhunt audit
  description: Refuse checkpoints that hold NaN, have blown up or are damaged.
  entry: nanhunt audit
  language: python
  files: '(\.(safetensors|pt|pth|ckpt|pth\.tar|keras|weights\.h5)|(^|/)(pytorch|adapter)_model[^/]*\.bin)$'
  # One process, so that the files of a series are judged together.
  require_serial: true
