"""Which variants to compare. Each mistake is found here, before any call."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from unittest import mock

from aes.core.errors import AesError, Diagnostic, InvalidInput, suggestion
from aes.llm import client_variables, resolve
from aes.settings import Settings, VariantForm, load_settings, unset_variables

CURRENT = "current"


def choose_variants(settings: Settings, names: Sequence[str], models: Sequence[str]) -> dict[str, VariantForm]:
    """By name: those of the settings, and one for each model. Raises `AesError`."""
    if not names and not models:
        known = f"--variant with one of: {', '.join(settings.variants)}"
        other_way = known if settings.variants else "add [variants.NAME] to the settings and give --variant NAME"
        raise AesError(f"there is nothing to compare. Give --model NAME, or {other_way}.")
    problems = [problem for name in names for problem in _mistakes_in(name, settings)]
    chosen = {name: settings.variants[name] for name in names if name in settings.variants}
    for model in dict.fromkeys(map(str.strip, models)):
        if not model:
            problems.append(Diagnostic("--model is empty. Give it the name by which the provider knows a model."))
        elif model in chosen or model == CURRENT:
            problems.append(Diagnostic(f'"{model}" is the name of a variant. Give --model the name of a model.'))
        else:
            chosen[model] = VariantForm(model=model)
    if problems:
        raise InvalidInput(problems)
    return chosen


def _mistakes_in(name: str, settings: Settings) -> Iterator[Diagnostic]:
    place = ("variants", name)
    if name == CURRENT:
        yield Diagnostic(f'"{CURRENT}" is the project as it is, and is always run. Give the variant another name.')
    elif name not in settings.variants:
        advice = suggestion(name, settings.variants) or f"Add [variants.{name}] to the settings, or give --model."
        yield Diagnostic(f'no variant is called "{name}". {advice}')
    else:
        variant = settings.variants[name]
        if not (variant.model or variant.agent or variant.env):
            yield settings.problem(place, f'the variant "{name}" changes nothing. Give it model, agent or env.')
        if variant.env and not variant.agent and _changes_the_agent(variant.env, settings):
            message = f'the `env` of the variant "{name}" does not reach the setting `agent`. Give it its own `agent`.'
            yield settings.problem(place, message)
        for text in (variant.model, variant.agent, *variant.env.values()):
            for unset in unset_variables(text or ""):
                yield settings.problem(place, f'the variant "{name}" needs the variable {unset}. Set it.')


def _changes_the_agent(variables: Mapping[str, str], settings: Settings) -> bool:
    """Settings are read once, for all variants. With these variables they might have named another agent."""
    forced = {name: getattr(settings, name) for name in settings.forced}
    with mock.patch.dict(os.environ, variables):
        return load_settings(forced).agent != settings.agent


def check_judges_stay(variants: Mapping[str, VariantForm], judge_models: Collection[str], settings: Settings) -> None:
    """Raise `InvalidInput` where `env` would take a judge or the simulated user to another provider."""
    problems = []
    for name, variant in variants.items():
        changed = {variable for variable, value in variant.env.items() if os.environ.get(variable) != value}
        for judge_model in judge_models if changed else ():
            if moved := sorted(changed.intersection(client_variables(resolve(judge_model, settings)))):
                message = (
                    f'the variant "{name}" sets {moved[0]}, which the model "{judge_model}" reads too, so the variant '
                    "would be judged in another way. Give that model its own base_url and api_key_env under [models]."
                )
                problems.append(settings.problem(("variants", name), message))
    if problems:
        raise InvalidInput(problems)
