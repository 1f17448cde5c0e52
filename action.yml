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
    description: >-
      The extras to install, separated by commas or spaces, such as "ultralytics, openvino". pyproject.toml lists them.
      cpu is added unless cuda is among them.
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
      working-directory: ${{ github.action_path }}
      run: |
        python scripts/requirements.py "$EXTRAS" > "$RUNNER_TEMP/modeltool-requirements.txt"
        python -m pip install --quiet -r "$RUNNER_TEMP/modeltool-requirements.txt" .
    - id: run
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        OUTPUT: ${{ inputs.output }}
      run: bash "${GITHUB_ACTION_PATH}/scripts/github-step"
