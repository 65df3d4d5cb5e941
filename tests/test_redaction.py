"""Credentials and the home folder stay out of run files, notebooks and pages."""

import argparse
import base64
import contextlib
import dataclasses
import re
import subprocess
import zlib
from pathlib import Path, PurePosixPath

import pytest
import torch

import nbmonitor
from nbmonitor import MonitorWarning, open_run
from nbmonitor.records import Entry
from tests.store.helpers import write_steps, writer_at
from tests.store.training import Training

SECRET = "FAKE-s3cr3t"
RANDOM = "0123456789abcdef" * 2 + "01234567"
UUID = "01234567-89ab-cdef-0123-456789abcdef"


@dataclasses.dataclass
class Database:
    host: str = "db.invalid"
    password: str = SECRET


class Client:
    def __repr__(self):
        return f"Client(region='north', api_key='{SECRET}', retries=3)"


SECRET_KEYS = (
    *("token", "hf_token", "HF_TOKEN", "hubToken", "use_auth_token", "authtoken", "HF_TOKEN_WRITE"),
    *("api_key", "apiKey", "APIKEY", "wandb_key", "x-api-key", "openai_api_key_2", "private_key"),
    *("password", "db.password", "PGPASSWORD", "smtp_pass", "pwd", "passphrase", "github_pat"),
    *("secret", "client_secret", "SECRET_KEY_BASE", "aws_access_key_id", "aws_secret_access_key"),
    *("auth", "credentials", "Authorization", "cookie", "slack_webhook_url"),
    *("pass", "dbpass", "passcode", "auth_header", "authorization_header", "bearer", "my_token"),
)

REDACTED = [
    *(({key: SECRET}, {key: "<redacted>"}) for key in SECRET_KEYS),
    ({"password": 123456789}, {"password": "<redacted>"}),
    ({"key": RANDOM, "my_key": RANDOM}, {"key": "<redacted>", "my_key": "<redacted>"}),
    ({"wandb": RANDOM, "x_key": UUID}, {"wandb": "<redacted>", "x_key": "<redacted>"}),
    ({"tokens": {"store": SECRET}}, {"tokens": {"store": "<redacted>"}}),
    ({"data": PurePosixPath(f"s3://a:{SECRET}@host")}, {"data": "s3:/<redacted>@host"}),
    ({"ftp": f"ann:{SECRET}@b.invalid/data"}, {"ftp": "<redacted>@b.invalid/data"}),
    ({"cmd": f"curl -u ann:{SECRET} b.invalid"}, {"cmd": "curl -u <redacted> b.invalid"}),
    ({"text": f"Invalid API key {RANDOM}"}, {"text": "Invalid API key <redacted>"}),
    ({"text": f"['wandb', 'login', '{RANDOM}']"}, {"text": "['wandb', 'login', '<redacted>']"}),
    ({"text": f"Cookie: a=b; session={SECRET}"}, {"text": "Cookie: <redacted>"}),
    ({"a": [{"b": ({"token": SECRET},)}]}, {"a": [{"b": [{"token": "<redacted>"}]}]}),
    ({"secrets": {"first": [SECRET]}}, {"secrets": {"first": ["<redacted>"]}}),
    ({"auth": ("annabel", SECRET)}, {"auth": ["<redacted>"] * 2}),
    ({"db": Database()}, {"db": {"host": "db.invalid", "password": "<redacted>"}}),
    ({"api": Client()}, {"api": "Client(region='north', api_key='<redacted>', retries=3)"}),
    ({"argv": ["--token", SECRET, "--lr", "1"]}, {"argv": ["--token", "<redacted>", "--lr", "1"]}),
    ({"headers": [["X-Api-Key", SECRET]]}, {"headers": [["X-Api-Key", "<redacted>"]]}),
    (
        {"env": [{"name": "HF_TOKEN", "value": SECRET}]},
        {"env": [{"name": "HF_TOKEN", "value": "<redacted>"}]},
    ),
    (
        {f"s3://b/a?sig={SECRET}": 1, f"s3://b/a?sig={SECRET}2": 2},
        {"s3://b/a?sig=<redacted>": 1, "s3://b/a?sig=<redacted> #1": 2},
    ),
]

# Each $ is a credential.
TEXTS = [
    "postgresql://$@db.invalid:5432/train",
    "https://$@git.invalid/a/b.git@v1",
    "https://s.invalid/a.tar?X-Amz-Credential=$&X-Amz-Expires=60&X-Amz-Signature=$",
    "https://s.invalid/a?sv=2024&sig=$#part",
    "pipe:curl -s 'https://s.invalid/{000..009}.tar?access_token=$' || true",
    "Max retries exceeded with url: /v1/data?key=$ (Caused by a time-out)",
    "https://s.invalid/cb#access_token=$&state=1",
    "https://hooks.slack.com/services/$",
    "Server=db;Uid=ann;Pwd=$;AccountKey=$",
    "python train.py --lr 0.1 --hf-token $ --wandb_api_key=$ db.password=$",
    "Command '['fetch', '--password', '$']' returned non-zero exit status 1.",
    "Namespace(lr=0.1, hf_token='$', max_tokens=5, eos_token='</s>')",
    '{"user": "ann", "password": "$"}',
    "headers={'Authorization': 'Bearer $'}",
    "Authorization: Basic $",
    "password: $",
]

KEPT = {
    "max_tokens": 512,
    "max_new_tokens": "512",
    "tokenizer": "gpt2",
    "tokenizer_name": "bert-base-uncased",
    "eos_token": "</s>",
    "pad_token": "PADDING",
    "think_token": "<think>",
    "eos_token_id": [1, 2],
    "additional_special_tokens": ["hello", "world"],
    "token_pattern": r"\w+",
    "experts_per_token": 2,
    "use_auth_token": True,
    "hub_token": None,
    "token_file": "token.txt",
    "num_key_value_heads": 8,
    "key": "image",
    "label_key": "labels",
    "metric_key_prefix": "eval",
    "forward_pass": "mixed",
    "pool_token": "mean",
    "target_token": "Paris",
    "session_key": "session_id",
    "file_pat": "*.png",
    "auth": "none",
    "lambda_secret": 0.75,
    "num_secrets": 4,
    "wandb": "offline",
    "image": "registry.invalid/torch:2.1@sha256:0123",
    "contact": "mailto:ann@host.invalid",
    "author": "someone",
    "commit": RANDOM,
    "name": "sk-learn-baseline-with-defaults",
    "columns": ["token", "label", "weight"],
    "data": "https://host.invalid:8080/sets/name@main/a.csv?split=train&revision=2",
    "weights": "hf://models/org/name@v1/model.pt",
    "lake": "abfss://container@account.invalid/path",
    "note": "The token is added at the end, with max_tokens: 5 and pad_token='[PAD]'",
}


def recorded(config):
    monitor = Training().session(1, config=config)
    assert SECRET.encode() not in monitor.path.read_bytes()
    return monitor.run.info["config"]


def unpacked(page):
    """What a page holds, with its compressed frame opened."""
    (frame,) = re.findall(r'document\.currentScript, null, "([\w+/=]+)"\);', page)
    return page + zlib.decompress(base64.b64decode(frame)).decode("latin-1")


def test_credentials_are_known_by_their_key_at_any_depth():
    # A value of its own for each, or finding one would give the others away.
    for given, expected in REDACTED:
        assert (
            nbmonitor.redaction.Redactor().value(nbmonitor.json_values.to_json(given)) == expected
        )
    config = argparse.Namespace(cases=[given for given, _ in REDACTED])
    assert recorded(config) == {"cases": [expected for _, expected in REDACTED]}


def test_credentials_are_known_by_their_place_in_a_text():
    texts = [text.replace("$", f"FAKE{number}x") for number, text in enumerate(TEXTS)]
    assert recorded({"texts": texts})["texts"] == [t.replace("$", "<redacted>") for t in TEXTS]


@pytest.mark.parametrize("password", ["p@ss", "a/b+c=", "p%40ss", "a#b?c", "1234"])
def test_a_urls_user_and_password_go_whatever_they_hold(password):
    config = {"db": f"mysql://ann:{password}@db.invalid/train"}
    assert recorded(config) == {"db": "mysql://<redacted>@db.invalid/train"}


def test_credentials_are_known_by_their_shape():
    shapes = ["hf_" + "aB" * 17, "ghp_" + "a1" * 18, "sk-proj-" + "aB3" * 9, "AKIA" + "A1" * 8]
    shapes += ["-----BEGIN RSA " + "PRIVATE KEY-----\nAAAA\n-----END RSA " + "PRIVATE KEY-----"]
    nested = f"https://a.invalid/?next=https%3A%2F%2Fb.invalid%2F%3Fsig%3D{SECRET}"
    assert recorded({"found": [f"got {shape} here" for shape in shapes], "url": nested}) == {
        "found": ["got <redacted> here"] * len(shapes),
        "url": "https://a.invalid/?next=<redacted>",
    }


def test_settings_that_only_sound_like_credentials_stay():
    assert recorded(KEPT) == KEPT


def test_a_password_that_is_a_common_word_leaves_the_runs_own_facts_alone():
    training = Training()
    for password in ("weight", "finished"):
        run = training.session(1, config={"password": password, "note": password}).run
    assert run.info["config"] == {"password": "<redacted>", "note": "finished"}
    assert (run.status, run.info["last_step"]) == ("finished", 2)
    assert run.info["model"]["parameters"][0]["name"] == "0.weight"


def test_an_error_keeps_no_credential_of_the_config_or_the_environment(monkeypatch):
    monkeypatch.setenv("SOME_SERVICE_TOKEN", "FAKE-environment")
    training, config = Training(), {"token": SECRET, "db": "pg://ann:FAKE-url@db.invalid"}
    # The last one lies across the point where a long error is cut.
    message = f"refused {SECRET}, FAKE-url and FAKE-environment".ljust(960) + " a://ann:FAKE" * 9
    with contextlib.suppress(ValueError), training.watch(config=config) as monitor:
        training.train(monitor, 1)
        raise ValueError(message.replace(":FAKE", ":FAKE@host"))
    assert b"FAKE" not in monitor.path.read_bytes()
    assert monitor.run.info["error"].startswith(
        "ValueError: refused <redacted>, <redacted> and <redacted> "
    )


def test_a_gap_its_warning_and_an_optimizers_settings_keep_no_credential():
    class Remote(dict):
        def items(self):
            raise subprocess.CalledProcessError(1, ["get", f"https://a.invalid/?token={SECRET}"])

    training = Training()
    training.optimizer.param_groups[0]["api_key"] = SECRET
    with training.watch() as monitor:
        training.train(monitor, 1)
        with pytest.warns(MonitorWarning, match="token=<redacted>"):
            monitor.step(Remote())
    assert "token=<redacted>" in monitor.run.gaps[0]["reason"]
    assert SECRET.encode() not in monitor.path.read_bytes()


def test_the_home_folder_is_a_tilde(tmp_path, monkeypatch):
    home = tmp_path / "ann"
    home.mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    config = {"data": home / "data", "others": [f"{home}abel/data", f"/mnt{home}"]}
    training = Training()
    with contextlib.suppress(OSError), training.watch("~/run.h5", config=config) as monitor:
        training.train(monitor, 1)
        state = monitor.state_dict()
        (home / "missing.csv").read_text()
    run = open_run(home / "run.h5")
    assert run.info["config"] == {"data": str(Path("~/data")), "others": config["others"]}
    assert run.info["error"].endswith(repr(str(Path("~/missing.csv"))))
    assert str(home) not in f"{state} {monitor} {run}"
    assert training.session(1, None, resume=state).path == home / "run.h5"


def test_what_the_user_logs_is_stored_as_it_is_but_left_out_of_a_page():
    metadata = {"token": "word", "url": f"https://a.invalid/?sig={SECRET}"}
    with nbmonitor.watch(torch.nn.Linear(1, 1), path="run.h5", show=False) as monitor:
        for step in range(1, 61):
            monitor.step(1000 if step == 55 else 1 + step % 2 / 100, metadata=metadata)
    assert monitor.run.batch_metadata(55) == metadata
    page = unpacked(monitor.run.to_html("page.html").read_text())
    assert "sig=<redacted>" in page
    assert SECRET not in page


def test_an_earlier_file_reads_whole_but_its_pages_and_comparisons_are_redacted():
    for rate in (1, 2):
        writer = writer_at(f"{rate}.h5")
        writer.write(Entry(0, "session", {"config": {"lr": rate, "token": f"{SECRET}{rate}"}}))
        write_steps(writer, 1, 5, ["loss/total"])
        writer.write(Entry(3, "gap", {"what": "it", "reason": f"a://ann:{SECRET}@host failed"}))
        writer.write(Entry(5, "status", {"status": "failed", "error": f"bad {SECRET}{rate}"}))
        writer.close()
    run, comparison = open_run("1.h5"), nbmonitor.compare("*.h5")
    assert run.info["config"] == {"lr": 1, "token": f"{SECRET}1"}
    assert comparison.to_pandas()["lr"].tolist() == [1, 2]
    assert SECRET not in comparison.to_pandas().to_csv()
    pages = [each.to_html("page.html").read_text() for each in (run, comparison)]
    pages += [each._repr_mimebundle_()["text/html"] for each in (run, comparison)]
    assert [SECRET in unpacked(page) for page in pages] == [False] * 4
    assert "bad <redacted>" in unpacked(pages[0])
