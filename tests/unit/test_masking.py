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
        "train.py --api-keys {} {} --secrets={},{}",
        "train.py --data s3://name:{}/{}/{}@bucket/d",
        "aws configure set aws_secret_access_key {}",
        "docker login -u me -p {} registry",
        "sh -c 'mysql -u me -p{}; redis-cli -a {}; docker login -p {}'",
        "curl -H 'Cookie: session={}' -H 'X-Api-Key: {}' -H 'Authorization: ApiKey {}'",
    ],
)
def test_secret_is_masked(command):
    masked = " ".join(mask_command(shlex.split(command.format(*[SECRET] * 4))))
    assert "***" in masked
    assert SECRET not in masked
    assert "and more" not in masked


@pytest.mark.parametrize(
    "command",
    [
        "train.py --tokenizer gpt2 --max-tokens 512 --monkey 3 --bypass yes",
        "train.py --pad_token_id 0 --eos-token </s>",
        "train.py --use-auth-token --epochs 3",
        "train.py --input_key prompt data.prompt_key=question --keys text label --max_token 4096",
        "train.py --image_token <image> --use_auth_token True --token_file /etc/hf/token",
        "pip install git+https://example.org:443/a/b.git@main docker://repo/image:1@sha256:ab12",
        "mkdir -p out",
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
        "('HF_TOKEN', 'SECRET')",
        "| api_key | SECRET |",
        "│ wandb key   │ SECRET │",
        "api_key\tSECRET",
        "+ aws configure set aws_secret_access_key SECRET",
        "++ export MY_SERVICE_TOKEN=SECRET",
        "+ serve --api-keys SECRET SECRET --port 80",
        "tokens = ['SECRET', 'SECRET']",
        "API_KEY_2=SECRET",
        '{"name": "HF_TOKEN", "value": "SECRET"}',
        "- name: HF_TOKEN\n  value: SECRET",
        "password: |\n  SECRET",
        "[rank0]:  '--token',\n[rank0]:  'SECRET',",
        "<password>SECRET</password>",
        "machine example.org login me password SECRET",
        "Incorrect API key provided: SECRET",
        "redirect=a%3Ftoken%3DSECRET",
        "İİİİ password=SECRET",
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
        "KeyError: 'token'",
        "max_new_tokens=512, decoder_start_token_id=50257, tokenizer=gpt2, token=None",
        "#running-req: 14, #token: 50211, token usage: 0.91",
        "Missing key(s) in state_dict: model.layers.0.mlp.fc1.weight",
        "unexpected key model.layers.31.self_attn.q_proj.lora_A; keys: ['input_ids', 'labels']",
        "HF_TOKEN is not set; pass a token or log in",
        "Invalid bearer token",
        "model = load(name, token=args.hub_token)",
        "PWD=/work/run7 GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/a81f0c9e77d2.json",
        f"commit {'3f9a1c07' * 5}, sha256:{'3f9a1c07' * 8}, cache key: {'3f9a1c07' * 4}",
        "/runs/sk-learn-baseline-2024-final/checkpoint-1500/model-00001-of-00004.safetensors",
        "TheBloke/Mixtral-8x7B-Instruct-v0.1-GPTQ as Qwen2VLForConditionalGeneration",
        "/tmp/torchinductor_me/c5/c5x7kq2mzr4w6yhd3nbv5tgp2jfs7lae4uoi6xcq3wzr5mk2hy7d.py",
        "GPU-8f6b1c2e-93ad-47d0-b5e1-0c7a9d3f2e41 in pod trainer-7d9f8b6c5d-x2k4q",
        "libc10.so(_ZN3c106detail14torchCheckFailEPKcS2_jRKSs+0x64)",
        "undefined symbol: _ZN3c1016DistBackendErrorD0Ev",
    ],
)
def test_what_explains_a_failure_stays(printed):
    assert mask_output(printed) == printed
