"""Errors of datasets, their loaders and their files."""

from rankwatch.diagnosis.known_errors.row import MISTAKE, KnownError
from rankwatch.model.causes import NODE_UNKNOWN
from rankwatch.model.messages import msg

ROWS = [
    KnownError(
        "data.unequal_samples",
        [
            "stack expects each tensor to be equal size",
            "each element in list of batch should be of equal size",
            "resize storage that is not resizable",
        ],
        example="RuntimeError: stack expects each tensor to be equal size, but got [3] at entry 0 "
        "and [5] at entry 1",
        near_miss="RuntimeError: stack expects a non-empty TensorList",
        advice=msg(
            "Tensors that are stacked, most often the samples of a batch, differ in size. Pad or "
            "resize them to one size, or give the DataLoader a collate_fn that does."
        ),
    ),
    KnownError(
        "data.empty",
        ["num_samples should be a positive integer"],
        example="ValueError: num_samples should be a positive integer value, but got num_samples=0",
        near_miss="ValueError: batch_size should be a positive integer value, but got batch_size=0",
        pattern=r"num_samples should be a positive integer value, but got num_samples=0",
        advice=msg(
            "The dataset is empty. Check its path on every node, and whether a filter has dropped "
            "every sample."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "data.cannot_collate",
        ["default_collate: batch must contain"],
        example="TypeError: default_collate: batch must contain tensors, numpy arrays, numbers, "
        "dicts or lists; found <class 'NoneType'>",
        near_miss="TypeError: batch must be a dict",
        advice=msg(
            "A sample contains something that cannot be put into a batch, such as None or a PIL "
            "image. Convert or drop it in the dataset, or give the DataLoader a collate_fn."
        ),
    ),
    KnownError(
        "data.cannot_pickle",
        ["can't pickle", "cannot pickle '", "can't get local object"],
        example="AttributeError: Can't pickle local object 'main.<locals>.collate'",
        near_miss="_pickle.UnpicklingError: pickle data was truncated",
        advice=msg(
            "An object that is saved or sent to another process must be picklable. Define "
            "functions and classes at the top level of a module, and open files and locks inside "
            "the worker. For a DataLoader, num_workers=0 avoids pickling."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "data.daemon_has_children",
        ["daemonic processes are not allowed to have children"],
        example="AssertionError: daemonic processes are not allowed to have children",
        near_miss="RuntimeError: cannot set daemon status of active thread",
        advice=msg(
            "A Pool or DataLoader worker tried to start child processes. Start none inside a "
            "worker (num_workers=0), or start the outer workers with ProcessPoolExecutor."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "data.loader_timeout",
        ["dataloader timed out after"],
        example="RuntimeError: DataLoader timed out after 120 seconds",
        near_miss="TimeoutError: The download timed out after 120 seconds",
        advice=msg(
            "No worker returned a batch within the DataLoader's timeout. Look for slow storage or "
            "a sample that hangs; num_workers=0 shows where. If loading is only slow, increase "
            "timeout."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "data.map_worker_died",
        ["has abruptly died during map operation"],
        example="RuntimeError: One of the subprocesses has abruptly died during map operation.To "
        "debug the error, disable multiprocessing.",
        near_miss="RuntimeError: Error during map operation",
        advice=msg(
            "A worker of datasets.map was killed or crashed, often because it ran out of memory. "
            "Lower num_proc and writer_batch_size, check dmesg for an OOM kill, or run without "
            "num_proc to see the error."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "data.columns_differ",
        [
            "all the data files must have the same columns",
            "couldn't cast array of type",
            "changed from ",
        ],
        example="TypeError: Couldn't cast array of type string to null",
        near_miss="RuntimeError: The learning rate changed from 0.1 to 0.01",
        pattern=r"All the data files must have the same columns|Couldn't cast array of type"
        r"|Column\(\S*\) changed from ",
        advice=msg(
            "Give all records the same columns and types, or pass features= to load_dataset or "
            "map. Arrow infers them from the first records, and a later record differs."
        ),
    ),
    KnownError(
        "data.arrow_overflow",
        ["offset overflow while concatenating arrays"],
        example="pyarrow.lib.ArrowInvalid: offset overflow while concatenating arrays",
        near_miss="OverflowError: Python int too large to convert to C long",
        advice=msg(
            "One column of an Arrow batch is too large for its 32-bit offsets. Lower "
            "writer_batch_size and batch_size in map, or use the types large_string and "
            "large_list."
        ),
    ),
    KnownError(
        "data.generation_failed",
        ["an error occurred while generating the dataset"],
        example="datasets.exceptions.DatasetGenerationError: An error occurred while generating "
        "the dataset",
        near_miss="Generating train split: 1000 examples",
        advice=msg(
            "datasets could not read or convert the data files. Read the exception above this one "
            "in the output: the cause is often an invalid record, or a column whose type changes."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "data.script_not_supported",
        ["dataset scripts are no longer supported"],
        example="RuntimeError: Dataset scripts are no longer supported, but found corpus.py",
        near_miss="FileNotFoundError: Couldn't find a dataset script at corpus/corpus.py",
        advice=msg(
            "Since version 4, datasets runs no loading scripts. Use a copy of the data in Parquet "
            "or JSON, or install 'datasets<4'."
        ),
        retry=MISTAKE,
    ),
    KnownError(
        "data.bad_json",
        ["jsondecodeerror:", "json parse error:"],
        example="json.decoder.JSONDecodeError: Extra data: line 2 column 1 (char 57)",
        near_miss="TypeError: Object of type float32 is not JSON serializable",
        advice=msg(
            "The text is not valid JSON. 'Extra data' most often means JSON Lines: parse it line "
            "by line. An error at char 0 means that the text is empty or not JSON: check whether "
            "another rank is still writing it."
        ),
    ),
    KnownError(
        "data.bad_image",
        ["image file is truncated", "cannot identify image file"],
        example="OSError: image file is truncated (12 bytes not processed)",
        near_miss="PIL.Image.DecompressionBombError: Image size (200000000 pixels) exceeds limit",
        advice=msg(
            "An image file is corrupt, or is not an image. Catch the error in the dataset and "
            "print the file's name, then replace or skip that file."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "file.stale_handle",
        ["stale file handle", "stale nfs file handle"],
        example="OSError: [Errno 116] Stale file handle",
        near_miss="ValueError: I/O operation on closed file.",
        advice=msg(
            "A file on a network file system was deleted or replaced while in use, often in a "
            "cache that ranks share. Put caches such as TRITON_CACHE_DIR on a local disk. "
            "Otherwise check the mount."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
    KnownError(
        "file.read_only",
        ["[errno 30] read-only file system"],
        example="OSError: [Errno 30] Read-only file system: '/home/alice/.cache'",
        near_miss="ValueError: assignment destination is read-only",
        advice=msg(
            "The path is read-only. Move the output or the cache (HF_HOME, XDG_CACHE_HOME) to a "
            "writable path. If the path was writable before, look for disk errors in dmesg."
        ),
        avoid_node=NODE_UNKNOWN,
    ),
]
