# Copy this to .github/workflows/. It expects a clone of modeltool, such as a submodule, in vendor/modeltool.
name: model
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ship:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
          submodules: true
      - uses: actions/cache@v4
        with:
          path: .modeltool-cache
          key: modeltool-${{ github.sha }}
          restore-keys: modeltool-
      - id: modeltool
        uses: ./vendor/modeltool
        with:
          extras: cpu  # add what your model needs, as in: ultralytics, openvino
      - run: echo "Deploy $MODEL"
        env:
          MODEL: ${{ steps.modeltool.outputs.model }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: modeltool
          path: modeltool-out
