- id: nanhunt-audit
  name: nanhunt audit
  description: Refuse checkpoints that hold NaN, have blown up or are damaged.
  entry: nanhunt audit
  language: python
  # The light install, without torch.
  additional_dependencies: [--no-deps, --requirement, requirements-gate.txt]
  files: '(\.(safetensors|pt|pth|ptl|ckpt|pth\.tar|pt\.tar|keras|weights\.h5|gguf|onnx|(safetensors|bin)\.index\.json)|(^|/)(pytorch|adapter|diffusion_pytorch)_model[^/]*\.bin)$'
  # One process, so that the files of a series are judged together.
  require_serial: true
