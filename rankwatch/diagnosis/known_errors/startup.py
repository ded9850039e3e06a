"""Errors of the shell, Python, Slurm and pyxis before the program runs. Most are bare lines."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "shell.windows_line_ends",
        [
            "$'\\r': command not found",
            "^m: bad interpreter",
            "\\r': no such file or directory",
            "\\r’: no such file or directory",
            "contains dos line breaks",
        ],
        example="train.sh: line 2: $'\\r': command not found",
        near_miss="train.sh: line 2: torchrun: command not found",
        advice=msg("The script has Windows line endings (CRLF). Convert it with dos2unix."),
        retry=MISTAKE,
    ),
    KnownError(
        "shell.option_as_command",
        [": command not found"],
        example="train.sh: line 9: --batch_size: command not found",
        near_miss="train.sh: line 9: nvidia-smi: command not found",
        pattern=r": --[\w=./-]+: command not found",
        advice=msg(
            "The shell ran an option as a command. Check the line above it: its backslash is "
            "missing or followed by a space, or the line is a comment."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "shell.command_not_found",
        [": command not found", ": not found"],
        example="train.sh: line 7: torchrun: command not found",
        near_miss="KeyError: 'tokenizer: not found'",
        pattern=r"\S: command not found|\bsh: \d+: \S+: not found",
        advice=msg(
            "The program is not in the job's PATH. Use its full path, or activate its environment "
            "inside the script: a batch job or ssh may not read your shell's settings."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "shell.bad_interpreter",
        [": bad interpreter:", "cannot execute: required file not found"],
        example="bash: /venv/bin/torchrun: /old/venv/bin/python: bad interpreter: No such file or "
        "directory",
        near_miss="bash: ./train: cannot execute binary file: Exec format error",
        advice=msg(
            "The program named in that file's first line (#!) cannot be run. If the environment "
            "was moved or copied, create it again. Check also that the file has no Windows line "
            "endings (CRLF)."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "shell.permission_denied",
        [": permission denied"],
        example="bash: ./train.sh: Permission denied",
        near_miss="git@example.org: Permission denied (publickey).",
        pattern=r"(?:\b(?:ba|z)?sh(?:: \d+)?|: line \d+|execve\(\)): \S+: Permission denied",
        advice=msg(
            "The job has no permission to run or write that file. Check it with `ls -l`. A script "
            "needs `chmod +x`, and its file system must not be mounted noexec."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "python.script_not_found",
        [": can't open file '"],
        example="/usr/bin/python3: can't open file '/job/trian.py': [Errno 2] No such file or "
        "directory",
        near_miss="cv2.error: imread_('a.jpg'): can't open/read file: check file path/integrity",
        advice=msg(
            "Python could not open the script. Check its path from the job's working directory, "
            "on every node and inside the container if there is one."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "python.main_module_not_found",
        [": no module named", ": error while finding module specification"],
        example="/usr/bin/python3: No module named trainer.main",
        near_miss="ImportError: No module named trainer",
        pattern=r"(?:^|[/ ])python[\d.]*: (?:No module named"
        r"|Error while finding module specification)",
        advice=msg(
            "`python -m` did not find that module. Check that this is the right Python, and start "
            "in the folder that contains the package, or add that folder to PYTHONPATH."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "python.no_main_guard",
        ["finished its bootstrapping phase", "start a new process before the"],
        example="RuntimeError: An attempt has been made to start a new process before the current "
        "process has finished its bootstrapping phase.",
        near_miss="RuntimeError: cannot start a process twice",
        advice=msg(
            "Each new process imports the script again, and so starts more processes. Put the "
            "script's main code under `if __name__ == '__main__':`."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "launch.variable_not_set",
        ["keyerror: 'local_rank'", "keyerror: 'rank'", "keyerror: 'world_size'"],
        example="KeyError: 'LOCAL_RANK'",
        near_miss="KeyError: 'rank'",
        pattern=r"KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE)'",
        advice=msg(
            "The script expects a launcher to set that variable. Start it with torchrun, or set "
            "LOCAL_RANK, RANK and WORLD_SIZE yourself."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "launch.tasks_do_not_match",
        ["in lightning, but the number of"],
        example="ValueError: You set `devices=4` in Lightning, but the number of tasks per node "
        "configured in SLURM `--ntasks-per-node=1` does not match.",
        near_miss="UserWarning: The `srun` command is available on your system but is not used.",
        advice=msg(
            "Under Slurm, Lightning needs one task for each GPU. Make --ntasks-per-node equal to "
            "devices, and --nodes equal to num_nodes."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "srun.program_not_found",
        ["execve(): "],
        example="slurmstepd: error: execve(): torchrun: No such file or directory",
        near_miss="slurmstepd: error: execve(): train.sh: Exec format error",
        pattern=r"execve\(\): \S+: No such file or directory",
        advice=msg(
            "Slurm did not find that program, or the interpreter in its first line, on the node. "
            "Activate the environment before srun, or give a full path that exists on every node."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "srun.step_too_large",
        ["unable to create step for job"],
        example="srun: error: Unable to create step for job 777: More processors requested than "
        "permitted",
        near_miss="srun: error: Unable to create step for job 777: Job/step already completing or "
        "completed",
        pattern=r"Unable to create step for job \d+: (?:More processors requested"
        r"|Requested node configuration|Memory required|Invalid generic resource)",
        advice=msg(
            "srun asked for more resources than the job has. Compare its tasks, CPUs, GPUs and "
            "memory with the #SBATCH lines, and look for SLURM_ variables left over from an outer "
            "job."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "srun.request_refused",
        ["batch job submission failed:", "unable to allocate resources:"],
        example="sbatch: error: Batch job submission failed: Requested node configuration is not "
        "available",
        near_miss="srun: job 777 queued and waiting for resources",
        advice=msg(
            "Slurm rejected the job. Compare the partition, account, time, GPUs and memory with "
            "what `sinfo` and `scontrol show partition` allow."
        ),
    ),
    KnownError(
        "pyxis.import_failed",
        ["pyxis: failed to import docker image"],
        example="slurmstepd: error: pyxis: failed to import docker image: "
        "registry.example.org#team/train:1",
        near_miss="pyxis: imported docker image: registry.example.org#team/train:1",
        advice=msg(
            "The image could not be pulled: read enroot's messages near this error. Check the "
            "name (REGISTRY#IMAGE:TAG), the login in enroot's .credentials file, and the free "
            "space in ENROOT_CACHE_PATH."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "pyxis.start_failed",
        [
            "pyxis: couldn't start container",
            "pyxis: failed to start container",
            "pyxis: container start failed",
            "pyxis: failed to create container filesystem",
        ],
        example="slurmstepd: error: pyxis: container start failed with error code: 1",
        near_miss="pyxis: creating container filesystem: pyxis_777.0",
        advice=msg(
            "The container did not start: read enroot's messages near this error. Check that the "
            "image and every path in --container-mounts exist on that node, and that "
            "ENROOT_DATA_PATH has space."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
