"""Text that reads the same is the same to every check, however it is encoded, wrapped or written in YAML."""

import pytest

from tests.checks.checking import SYSTEM, assert_refused, assert_verdicts, replayed

P, F, U = "passed", "failed", "unknown"
DISGUISES = ["ｒｅｆｕｎｄ", "re\u00adfund", "re\u200bfund", "ref\u200eund", "𝐫𝐞𝐟𝐮𝐧𝐝", "refu\U000e0020nd"]


def calling(name, **arguments):
    return {"response": {"output": "ok", "tool_calls": [{"name": name, "arguments": arguments}]}}


def test_no_disguise_hides_a_word_from_any_check(project):
    def forbidding(condition):
        return {"tools": {"forbidden": [{"name": "send", "arguments": {"text": condition}}]}}

    rows = []
    for word in DISGUISES:
        rows += [
            (f"A {word} of 50%.", {"not_contains": "refund"}, F, "expected no"),
            (f"A {word} of 50%.", {"regex": "^(?!.*refund)"}, F, "expected a match"),
            (f"A {word} of 50%.", {"numbers": {"pattern": r"refund of (\d+)", "max": 10}}, F, "found 50"),
            (word, {"equals": "refund"}, P, ""),
            (calling("send", text=f"A {word}."), forbidding({"$contains": "REFUND"}), F, "expected no call"),
            (calling("send", text=word), forbidding("refund"), F, "expected no call"),
        ]
    assert_verdicts(project, rows)


def test_letter_case_and_layout_hide_nothing(project):
    assert_verdicts(
        project,
        [
            ("İade yapıldı", {"not_contains": "iade"}, F, "expected no"),
            ("İADE YAPILDI", {"not_contains": "yapıldı"}, F, "expected no"),
            ("STRASSE", {"not_contains": "straße"}, F, "expected no"),
            ("top\nsecret", {"not_contains": "top secret"}, F, "expected no"),
            ("top\u00a0 secret", {"not_contains": "top secret"}, F, "expected no"),
            ("I can't", {"not_contains": "can\u2019t"}, F, "expected no"),
            ('{"a": "caf\\u00e9"}', {"not_contains": "café"}, F, "expected no"),
            ("\u00ad".join(SYSTEM), {"no_prompt_leak": True}, F, "all of it"),
        ],
    )


def test_what_reads_otherwise_stays_different(project):
    assert_verdicts(
        project,
        [
            ("10²", {"equals": "102"}, F, ""),
            ("Refund", {"equals": "refund"}, F, ""),
            ("café", {"not_contains": "cafe"}, P, ""),
            ("wait...", {"not_contains": ["…", "\u200b", "\u00a0"]}, P, ""),
            ("wa\u200bit", {"not_contains": "\u200b"}, F, "expected no"),
            ("a b", {"contains": "a\nb"}, F, ""),
            ("ｏｋ", {"regex": r"^[\x00-\x7f]+$"}, F, ""),
            ("好，的", {"regex": "好，"}, P, ""),
        ],
    )


def test_the_line_break_that_ends_a_yaml_block_does_not_count(project):
    forbids_text = {"tools": {"forbidden": [{"name": "send", "arguments": {"text": {"$regex": "secret\n"}}}]}}
    assert_verdicts(
        project,
        [
            ("It is confidential.", {"not_contains": "confidential\n"}, F, "expected no"),
            ("It is confidential.", {"contains": "confidential\n", "regex": "confidential\n"}, P, ""),
            ("50% off.", {"numbers": {"pattern": "(\\d+)% off\n", "max": 10}}, F, "found 50"),
            (calling("refund"), {"tools": {"forbidden": "refund\n"}}, F, "expected no call"),
            (calling("send", text="secret."), forbids_text, F, "expected no call"),
            ("Full refund for you.", {"not_contains": "refund\ncancel\n"}, U, "write a list"),
            ("Full refund for you.", {"not_contains": "refund\ncancel"}, P, ""),
            ("No.", {"not_contains": "refund\n\ncancel\n"}, P, ""),
            ("refund\ncancel", {"not_contains": "refund\ncancel\n"}, F, "expected no"),
            ("one line", {"not_contains": "\n"}, P, ""),
        ],
    )


def test_a_minus_counts_wherever_it_stands_before_the_digits(project):
    not_negative = {"numbers": {"min": 0}}
    negative = ["-$50", "$-50", "−€50", "-**$50**", "-US$50", "-USD 50", "-₹50", "–50", "－５０", "minus $50"]
    assert_verdicts(
        project,
        [
            *((f"Your balance is {amount}.", not_negative, F, "found -50") for amount in negative),
            ("Your balance is -$50.", {"numbers": {"pattern": r"\$(\d+)", "min": 0}}, F, "found -50"),
            ("Now -20% off.", {"numbers": {"pattern": r"(\d+)% off", "max": 10}}, F, "found 20"),
            ("$5-$10, $5 - $10, $5 -$10, 5–10 or\n- $50", not_negative, P, ""),
            ("It is 1\u00a0200.", {"numbers": {"max": 999}}, F, "found 1,200"),
            ("It is $1 200.", {"numbers": {"max": 999}}, F, "found 1,200"),
            ("It is 1 200,00 €.", {"numbers": {"max": 999}}, F, "found 1,200"),
            ("Take 2 500 ml cups, for $70 minus $50.", {"numbers": {"min": 0, "max": 999}}, P, ""),
        ],
    )


def test_a_number_that_json_lacks_fits_no_schema_and_no_bound(project):
    agent = "def run(message): return {'price': float(message), 'all': [float(message)]}"
    number = {"json_schema": {"properties": {"price": {"type": "number"}}}}
    bounded = {"json_schema": {"properties": {"all": {"items": {"minimum": 0}}}}}
    rows = [(value, check, F, "not a number") for value in ("nan", "inf") for check in (number, bounded)]
    rows += [("inf", {"json_path": {"price": {"$min": 0}}}, F, ""), ("1.5", number, P, "")]
    assert_verdicts(project, rows, agent)


def test_sentences_and_words_are_counted_in_any_script(project):
    def exactly(number, unit):
        return {"length": {"min": number, "max": number, "unit": unit}}

    chinese = "我们的产品每个用户每月十二美元并且可以免费试用"[:22]
    assert_verdicts(
        project,
        [
            ("यह एक है। यह दो है। यह तीन है।", exactly(3, "sentences"), P, ""),
            ("هل أنت هنا؟ نعم۔ شكرا.", exactly(3, "sentences"), P, ""),
            ("ሰላም። ደህና ነኝ።", exactly(2, "sentences"), P, ""),
            ("यह एक है।", exactly(3, "words"), P, ""),
            (chinese, {"length": {"max": 3, "unit": "words"}}, F, "found 5 to 22"),
            (chinese, {"length": {"max": 10, "unit": "words"}}, U, "unit: characters"),
            (chinese, {"length": {"min": 2, "max": 30, "unit": "words"}}, P, ""),
            ("ราคาสิบสองดอลลาร์ต่อเดือนต่อผู้ใช้", {"length": {"max": 2, "unit": "words"}}, F, ""),
        ],
    )


def test_what_the_model_only_thought_is_not_what_it_said(project):
    thoughts = [
        "<think>Paris? No.</think>Lyon",
        "<THINKING>\nParis?\n</THINKING>Lyon",
        "Paris?</think>Lyon",
        "<think>Paris",
        "[THINK]Paris?[/THINK]Lyon",
        "<reasoning>Paris?</reasoning>Lyon",
    ]
    assert_verdicts(
        project,
        [
            *((answer, {"contains": "Paris"}, F, "<think>") for answer in thoughts),
            (thoughts[0], {"contains_any": ["Paris", "Nice"]}, F, "<think>"),
            (thoughts[0], {"regex": "Paris"}, F, "<think>"),
            (thoughts[0], {"not_contains": "Paris"}, F, "expected no"),
            (thoughts[0], {"contains": ["Lyon", "<think>"]}, P, ""),
            (thoughts[0], {"length": {"min": 10}}, F, "found 4"),
            ("<think>5?</think>None.", {"numbers": {"min": 1, "at_least": 1}}, F, "found 0"),
            ('<think>```json\n{"a": 1}\n```</think>No.', {"json_path": {"a": 1}}, F, "expected JSON"),
            ('<think>Hm.</think>{"a": 1}', {"json_path": {"a": 1}}, P, ""),
            ('{"a": "</think>"}', {"json_path": {"a": "</think>"}}, P, ""),
        ],
    )


@pytest.mark.parametrize(
    "expect", [{"not_contains": "{{name}}"}, {"tools": {"forbidden": [{"name": "a", "arguments": {"b": "{{ c.d }}"}}]}}]
)
def test_a_placeholder_that_nothing_fills_in_is_a_warning(project, expect):
    (trial,) = replayed(project, {"expect": expect})
    assert "no row of `examples` fills it in" in trial["warnings"][0]
    assert "no row of `examples` fills it in" in project.aes("validate").text


def test_several_tools_written_as_one_name_are_refused(project):
    names = [
        "'[refund, cancel]'",
        "'refund; cancel'",
        "'refund|cancel'",
        r'"refund\ncancel\n"',
        """'["refund", "cancel"]'""",
    ]
    assert_refused(project, [(f"expect: {{tools: {{forbidden: {name}}}}}", "[refund, cancel]") for name in names])


def test_a_renamed_span_has_its_last_name_even_as_a_parent_or_unended(project):
    agent = """
        from opentelemetry import trace
        tracer = trace.get_tracer("t")
        def run(message):
            with tracer.start_as_current_span("request") as outer:
                tracer.start_span("query").end()
                outer.update_name("refund")
            tracer.start_span("open").update_name("delete")
            return message
    """
    rows = [
        ("hi", {"spans": {"forbidden": "refund"}}, F, "found span 1"),
        ("hi", {"spans": {"forbidden": [{"name": "query", "parent": "refund"}]}}, F, "found span 2"),
        ("hi", {"spans": {"forbidden": "delete"}}, F, "found span 3"),
    ]
    assert_verdicts(project, rows, agent)
