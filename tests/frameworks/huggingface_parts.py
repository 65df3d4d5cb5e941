import torch
import transformers
from transformers import Trainer, TrainingArguments

# As many tokens in a text as in the vocabulary, so that shapes do not tell the class axis.
VOCABULARY = LENGTH = 12
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def bert(kind=transformers.BertForSequenceClassification, **settings):
    torch.manual_seed(0)
    settings = settings or {"id2label": {0: "low", 1: "middle", 2: "high"}}
    return kind(transformers.BertConfig(**_SIZES, initializer_range=0.5, **settings))


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES, initializer_range=0.5))


def texts(count=38, seed=0):
    return torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(seed))


def classified(count=38, seed=0):
    """By default 5 batches, of which the last is short."""
    return [{"input_ids": text, "labels": text[0] // 4} for text in texts(count, seed)]


def continued(count=38, seed=0):
    """Prompts of several lengths, whose tokens are not to be predicted."""
    positions = torch.arange(LENGTH)
    return [
        {"input_ids": text, "labels": text.masked_fill(positions < index % 9, -100)}
        for index, text in enumerate(texts(count, seed))
    ]


def stacked(examples):
    return {name: torch.stack([example[name] for example in examples]) for name in examples[0]}


def trainer_with(model, data, *callbacks, kind=Trainer, given=None, **settings):
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    make = (
        transformers.Seq2SeqTrainingArguments
        if "predict_with_generate" in settings
        else TrainingArguments
    )
    arguments = make("saved", **defaults | settings)
    return kind(model, arguments, train_dataset=data, callbacks=list(callbacks), **given or {})


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]
