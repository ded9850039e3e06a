"""Finds secrets by their own format, or by the URL, header or command around them."""

from rankwatch.model.secrets.patterns import AFTER_AN_ESCAPE, Spans, compiled

_HEX, _ALNUM, _URL_SAFE, _BASE64 = "[0-9a-fA-F]", "[0-9A-Za-z]", r"[\w=-]", r"[\w+/=-]"
_DOTTED = r"[\w=.-]"

# The prefixes, the characters that follow, and how many at least. Mostly after gitleaks' list.
TOKENS = [
    ("hf_ api_org_", _ALNUM, 20),  # Hugging Face
    ("wandb_v1_", r"\w", 20),
    ("sk- pplx- xai- tskey-", _URL_SAFE, 20),  # OpenAI, Anthropic and others
    ("ghp_ gho_ ghu_ ghs_ ghr_ github_pat_", r"\w", 20),
    ("glpat- glrt- gldt- glft- glcbt- glptt- gloas- glimt-", _DOTTED, 16),  # GitLab
    ("glagent- glffct- glsoat- GR1348941", _URL_SAFE, 20),
    ("AKIA ASIA ABIA ACCA A3T", "[A-Z0-9]", 16),  # AWS
    ("ABSK bedrock-api-key-", _BASE64, 28),
    ("AIza", _URL_SAFE, 30),  # Google
    ("LTAI", _ALNUM, 20),  # Alibaba
    ("dapi doo_v1_ dop_v1_ dor_v1_", _HEX, 32),  # Databricks, DigitalOcean
    ("xoxa- xoxb- xoxe- xoxo- xoxp- xoxr- xoxs- xapp-", _URL_SAFE, 10),  # Slack
    ("pypi-AgE npm_ rubygems_ CLOJARS_ AKCp cmVmd", _URL_SAFE, 36),  # package registries
    ("hvs. hvb. dp.pt. ops_eyJ AGE-SECRET-KEY-1", _BASE64, 40),  # stores of secrets
    ("sha256~ HRKU- fo1_ fm1a_ fm1r_ fm2_ tk-us- v1.0-", _BASE64, 43),  # hosting
    ("glc_ glsa_ eyJrIjoi sntrys_ sntryu_", _BASE64, 32),  # Grafana, Sentry
    ("dt0c01. SG. xkeysib- pat. sat.", _DOTTED, 64),  # Dynatrace, mail, Harness
    ("NRAK- NRII- NRJS- API-", _ALNUM, 19),  # New Relic, Octopus
    ("sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_", _ALNUM, 10),  # Stripe
    ("shpat_ shpca_ shppa_ shpss_ shippo_live_ shippo_test_ SK sk_ pul-", _HEX, 32),
    ("sq0atp- EAAA EAAC EAAM EZAK EZTK duffel_live_ duffel_test_", _URL_SAFE, 22),
    ("pscale_tkn_ pscale_pw_ pscale_oauth_ PMAK- sgp_ fio-u- s-s4t2", _DOTTED, 32),
    ("pnu_ lin_api_ ntn_ rdme_ ico- p8e-", _ALNUM, 32),
    ("sm_aat_ sm_pat_ sm_sat_ FLWSECK_TEST-", _ALNUM, 12),
]
_OTHER_TOKENS = [
    r"eyJ[\w-]{10,1024}\.[\w-]{10,}(?:\.[\w-]*)?",  # JSON Web Token
    r"[\w~.]{3}\dQ~[\w~.-]{31,}",  # Microsoft Entra
    r"\w{14}\.atlasv1\.[\w=-]{60,}",  # Terraform
    r"A3-[A-Z0-9]{6}-[A-Z0-9-]{29,30}",  # 1Password
    r"pat\w{14}\.[0-9a-f]{64}",  # Airtable
    r"\d{5,16}:A[\w-]{34}",  # Telegram
]
_BY_PREFIX = [
    f"(?:{'|'.join(prefixes.replace('.', '[.]').split())}){characters}{{{least},}}"
    for prefixes, characters, least in TOKENS
]
_TOKEN = rf"(?=[\w.~:=+/-]{{15}})(?:\b|{AFTER_AN_ESCAPE})(?:{'|'.join(_BY_PREFIX + _OTHER_TOKENS)})"
# Such as a folder named sk-learn-experiments-baseline.
_WORDS = r"(?:(?:[A-Z]?[a-z]{1,15}\d{0,4}|\d{1,8}[a-zA-Z]?)(?:[-_.]|$)){3,}"

_VALUE = r"""["']?([^\s"']+)"""
_COMMAND = r"\b[^\n;|&]{0,256}?\s"
# A word that the text must hold, and a pattern for it in lower case whose group is the secret.
_SURROUNDINGS = [
    ("://", r"://[^/\s:@]{0,256}:([^/\s]+)@(?!sha256:)"),
    # With a slash in it, unless that follows a port.
    ("://", r"""://[^/\s:@\[]{0,256}:(?!\d{1,5}/)([^\s@"'/]{0,256}/[^\s@"']{0,256})@(?!sha256:)"""),
    ("://", r"https?://([^/\s:@]+)(?::|:x-oauth-basic)?@"),
    ("sig", r"[?&](?:sig|signature|x-amz-signature|x-goog-signature)=([^&\s]+)"),
    (
        "hook",
        r"(?:hooks\.(?:slack|zapier)\.com|/api/webhooks|webhook\.office\.com|/bot/v2/hook)/(\S+)",
    ),
    ("bearer", r"""\bbearer\s+(?!(?:token|auth[a-z]*)\b)([^\s"']+)"""),
    ("authorization", r"""authorization\\?["']?\]? ?[:=,] ?b?\\?["']?[a-z-]{3,12} ([^\s"']{8,})"""),
    ("authorization", r"""authorization["']?:\s*["']?(?:basic|token)\s+([^\s"']+)"""),
    ("cookie", r"""cookie["']?: ?b?["']?[\w.-]{1,64}=([^\n"']+)"""),
    ("wandb", rf"\bwandb\s+login\s+(?:--\S{{1,64}}\s+){{0,4}}(?!-){_VALUE}"),
    ("sshpass", rf"\bsshpass\s+-p\s*{_VALUE}"),
    ("curl", rf"""\bcurl{_COMMAND}(?:-u\s*|--user[\s=]+)["']?[^\s:]{{0,256}}:{_VALUE}"""),
    ("login", rf"\b(?:docker|podman|registry|oras|az) login{_COMMAND}-p\s*{_VALUE}"),
    ("mysql", rf"\bmysql(?:dump|admin)?{_COMMAND}-p{_VALUE}"),
    ("redis-cli", rf"\bredis-cli{_COMMAND}-a\s+{_VALUE}"),
]


def find_tokens(text: str) -> Spans:
    for token in compiled(_TOKEN).finditer(text):
        if not compiled(_WORDS).fullmatch(token[0][:256]):
            yield token.span()


def find_by_surroundings(lower: str) -> Spans:
    for word, pattern in _SURROUNDINGS:
        if word in lower:
            yield from (found.span(1) for found in compiled(pattern).finditer(lower))
