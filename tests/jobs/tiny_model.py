"""Makes a random model, its tokenizer and some data: tiny_model.py FOLDER"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

folder = Path(sys.argv[1])
words = ["<unk>", "</s>", "plus", *map(str, range(61))]
tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(
    tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>", pad_token="</s>"
).save_pretrained(folder / "model")
config = LlamaConfig(
    vocab_size=len(words), hidden_size=16, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2, bos_token_id=None, eos_token_id=1,
)  # fmt: skip
LlamaForCausalLM(config).save_pretrained(folder / "model")

sums = [(f"{n} plus {n}", str(2 * n)) for n in range(30)]
rows = [{"text": f"{task} {result}", "task": task, "result": result} for task, result in sums]
(folder / "data").mkdir()
(folder / "data/train.json").write_text(json.dumps(rows))
# LLaMA-Factory's list of datasets, each named after the column that it takes for the prompt.
datasets = {
    column: {
        "file_name": "data/train.json",
        "columns": {"prompt": column, "query": None, "response": "result"},
    }
    for column in ("text", "missing")
}
(folder / "dataset_info.json").write_text(json.dumps(datasets))
