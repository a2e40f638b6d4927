# torch_xla ends at torch 2.9. PyPI's build of that torch brings gigabytes of CUDA libraries.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.9.1=cpu_generic*
  - pip
  - pip:
      - torch_xla==2.9.0
      - numpy
      - tokenizers>=0.23,<0.24
