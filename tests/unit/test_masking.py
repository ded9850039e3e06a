import shlex

import pytest

from rankwatch.model.masking import mask_command, mask_output

SECRET = "Zq8xSecretValue"


@pytest.mark.parametrize(
    "command",
    [
        "train.py --token {}",
        "train.py --hub_token={}",
        "train.py --wandb-api-key {}",
        "train.py --apikey '{} and more'",
        "train.py '--password={} and more'",
        "train.py logger.api_key={}",
        "env HF_TOKEN={} AWS_SECRET_ACCESS_KEY={} PGPASSWORD={} python",
        "bash -c 'export WANDB_API_KEY=\"{}\"; python t.py --hf-token {}'",
        'train.py --config \'{{"auth_token": "{}"}}\'',
        "git clone https://alice:{}@example.org/repo",
        "curl -H 'Authorization: Bearer {}' 'https://example.org/?sig={}&a=1'",
        "git clone https://{}@example.org/repo",
        "train.py --authToken {} --hftoken={} clientSecret={}",
        "curl -u me:{} https://hooks.slack.com/services/{}",
        "sh -c 'sshpass -p {} ssh node; curl -s -u me:{} x'",
        "wandb login {}",
        "wandb login --relogin {}",
        "train.py hf_{}{}",
        r"train.py 'a\npassword={}' 'b\nhf_{}{}'",
        "train.py db.password=ab,{}",
        "train.py next=a%3Dhf_{}{}",
    ],
)
def test_secret_is_masked(command):
    masked = " ".join(mask_command(shlex.split(command.format(*[SECRET] * 3))))
    assert "***" in masked
    assert SECRET not in masked
    assert "and more" not in masked


@pytest.mark.parametrize(
    "command",
    [
        "train.py --tokenizer gpt2 --max-tokens 512 --monkey 3 --bypass yes",
        "train.py --pad_token_id 0 --eos-token </s>",
        "train.py --use-auth-token --epochs 3",
        "torchrun --rdzv-endpoint=http://node:29500/x --nproc-per-node 8 a@b.py",
    ],
)
def test_ordinary_arguments_stay(command):
    assert mask_command(command.split()) == command.split()


@pytest.mark.parametrize(
    "printed",
    [
        "Command '['false', '--token', 'SECRET']' returned non-zero exit status 1.",
        "Config(api_key=b'SECRET', auth=('bob', 'SECRET'), password=SecretStr('SECRET'))",
        "api_key: ['SECRET']",
        "api_key: str = 'SECRET'",
        "password=a[b]SECRET",
        "  wandb_api_key ........ SECRET",
        "api_key   =   SECRET",
        "{'Authorization': 'Basic SECRET'}",
        'os.environ["HF_TOKEN"] = "SECRET"',
        r"{\"password\": \"SECRET\"}",
    ],
)
def test_printed_secret_is_masked(printed):
    assert SECRET not in mask_output(printed.replace("SECRET", SECRET))


@pytest.mark.parametrize(
    "printed",
    [
        "ValueError: eos_token_id=50257 is out of range; pad_token_id=None",
        "tokenizer.pad_token = tokenizer.eos_token",
        "self.cache[key] = value",
        "Fetching the key... done",
    ],
)
def test_what_explains_a_failure_stays(printed):
    assert mask_output(printed) == printed
