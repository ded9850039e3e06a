name: Run in Debian
description: Runs a command as root in Debian 12, whose packages and mirrors the scripts use.

inputs:
  command:
    description: The command, from the root of the checkout.
    required: true

runs:
  using: composite
  steps:
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: ${{ runner.temp }}/micromamba
        init-shell: none
    # Privileged and among the runner's processes, since the tests load probes and build guests.
    - shell: bash
      env:
        COMMAND: ${{ inputs.command }}
      run: |
        docker run --rm --init --privileged --pid=host --cgroupns=host --shm-size=4g \
          --env COMMAND --volume "$PWD:/checkout" --workdir /checkout \
          --volume "$RUNNER_TEMP/micromamba:/usr/local/bin/micromamba:ro" \
          debian:12 bash -ec '
            apt-get update -qq
            apt-get install -qq --no-install-recommends ca-certificates git python3-dev python3-venv
            git config --global safe.directory /checkout
            exec $COMMAND'
