name: modeltool
description: Turn a PyTorch checkpoint into a verified int8 ONNX model, and fail the job if it is not fit to ship.
inputs:
  config:
    description: The modeltool.toml, or its folder.
    default: "."
  output:
    description: The folder for the model and the reports.
    default: modeltool-out
  extras:
    description: "Which extras to install: cpu or cuda, and any of transformers, openvino, parquet and coco."
    default: cpu
  python-version:
    description: The Python to run it with.
    default: "3.11"
outputs:
  model:
    description: The deployable model. Empty unless every gate passed.
    value: ${{ steps.run.outputs.model }}
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}
    - shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: python -m pip install --quiet "${GITHUB_ACTION_PATH}[${EXTRAS}]"
    - id: run
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        OUTPUT: ${{ inputs.output }}
      run: bash "${GITHUB_ACTION_PATH}/scripts/github-step"
