# Builds the wheels, the Debian packages and the image from a tag, tries each, and publishes them.
# docs/releases.md says what to set first.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  HOMEPAGE: ${{ github.server_url }}/${{ github.repository }}

jobs:
  tests:
    uses: ./.github/workflows/regress.yml

  packages:
    strategy:
      matrix:
        arch: [amd64, arm64]
    runs-on: ubuntu-24.04
    # Programs that are linked on the runner itself need a newer glibc than a BlueField-3 may have.
    container: rust:1.94-bookworm
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
      MAINTAINER: ${{ vars.MAINTAINER }}
    steps:
      - uses: actions/checkout@v4
      - name: Check the tag and the maintainer
        run: |
          : "${MAINTAINER:?set the variable MAINTAINER of this repository to NAME <ADDRESS>}"
          version=$(cargo pkgid --package kvdock | sed 's/.*[#@]//')
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "the tag must be v$version, as in Cargo.toml"; exit 1; }
          for field in version appVersion; do
            grep -qxF "$field: $version" deploy/helm/kvdock/Chart.yaml || { echo "set $field in Chart.yaml to $version"; exit 1; }
          done
      - run: scripts/package --arch "$ARCH" --maintainer "$MAINTAINER" --homepage "$HOMEPAGE" --output dist
      - run: |
          printf '\n[project.urls]\nRepository = "%s"\n' "$HOMEPAGE" >>pyproject.toml
          scripts/wheel --arch "$ARCH" --output dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.arch }}
          path: dist

  # On each kind of machine itself, with no emulation.
  try-and-image:
    needs: packages
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: packages-${{ matrix.arch }}
          path: dist
      - run: scripts/lib/try-install.sh wheel dist/*.whl
      - run: scripts/lib/try-package.sh dist/*.deb
      - run: |
          docker build --file deploy/Dockerfile --tag "kvdock:$ARCH" \
            --label "org.opencontainers.image.source=$HOMEPAGE" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.version=${GITHUB_REF_NAME#v}" .
          docker run --rm "kvdock:$ARCH" --version
          docker save --output "kvdock-image-$ARCH.tar" "kvdock:$ARCH"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: kvdock-image-*.tar

  publish:
    needs: [tests, try-and-image]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: python3 scripts/lib/check_release.py dist
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for arch in amd64 arm64; do
            docker load --input "dist/kvdock-image-$arch.tar"
            docker tag "kvdock:$arch" "$image-$arch"
            docker push "$image-$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Make the release
        working-directory: dist
        run: |
          sha256sum -- *.whl *.deb >SHA256SUMS
          [[ $GITHUB_REF_NAME != *-* ]] || early=(--prerelease)
          gh release create "$GITHUB_REF_NAME" --verify-tag "${early[@]}" \
            --notes "See $HOMEPAGE/blob/$GITHUB_REF_NAME/CHANGELOG.md before you upgrade." -- *.whl *.deb SHA256SUMS
