name: Release
on:
  push:
    tags: ["ascend-*-v*"]
permissions:
  contents: read
env:
  TAG: ${{ github.ref_name }}
jobs:
  test:
    uses: ./.github/workflows/ci.yml

  # Builds and runs our code and others', so it has no right to publish.
  prepare:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.11"
      - run: uv run --directory tools -m release prepare "$TAG"
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist/${{ github.ref_name }}

  publish:
    needs: [test, prepare]
    runs-on: ubuntu-latest
    environment: release
    permissions:
      id-token: write
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: release
      - uses: astral-sh/setup-uv@v7
      - run: uv publish --trusted-publishing always files/*
      - run: gh release create "$TAG" files/* --repo "$GITHUB_REPOSITORY" --notes-file notes.md
        env:
          GH_TOKEN: ${{ github.token }}
