"""What the prefix cache reuses, and so what one client can learn of another's prompt."""

from tests.server.clients import post, user

SECRET = "the code is 31415 and no other"
SYSTEM = [{"role": "system", "content": "Answer in a few words."}]


def usage(service, prompt):
    """The prompt's tokens, and how many of them were reused."""
    path, name = ("completions", "prompt") if isinstance(prompt, str) else ("chat/completions", "messages")
    found = post(service, f"/v1/{path}", {name: prompt, "max_tokens": 1})[1]["usage"]
    return found["prompt_tokens"], found["prompt_tokens_details"]["cached_tokens"]


def test_guessing_the_start_of_a_message_reuses_no_more_than_a_wrong_guess(in_process):
    service = in_process("chat")
    for before, role in [([], "user"), (SYSTEM, "user"), ([], "system")]:
        after = user("go") if role == "system" else []
        usage(service, [*before, {"role": role, "content": SECRET}, *after])
        guesses = ["wrong", SECRET[:5] + "??", SECRET[:14], SECRET[:-1]]
        reused = {usage(service, [*before, {"role": role, "content": each}, *after])[1] for each in guesses}
        assert len(reused) == 1


def test_a_raw_prompt_is_reused_only_whole(in_process):
    service = in_process("lm")
    tokens, _ = usage(service, SECRET)
    assert [usage(service, guess)[1] for guess in (SECRET[:-1], SECRET[:14], SECRET[:5] + "??")] == [0, 0, 0]
    assert usage(service, SECRET)[1] == tokens - 2
    assert usage(service, SECRET + " one")[1] == tokens


def test_a_guess_that_was_sent_first_does_not_show_whether_it_came_true(in_process):
    service, right, wrong = in_process("lm"), "my pin is 2", "my pin is 3"
    before = [usage(service, guess) for guess in (right, wrong, right, wrong)][2:]
    usage(service, "my pin is 2718")
    assert [usage(service, guess) for guess in (right, wrong)] == before


def test_a_shared_system_message_and_earlier_turns_are_reused(in_process):
    service = in_process("chat")
    system = [{"role": "system", "content": "Be kind. " * 9}]
    turns = [*system, *user("one"), {"role": "assistant", "content": "two"}]
    for shared, first, second in [(system, "x", "y"), (turns, "three", "four")]:
        usage(service, [*shared, *user(first)])
        answer_start = len(service.pipe.task.chat_layout.prompt(shared))  # as long as a user's turn's start
        assert usage(service, [*shared, *user(second)])[1] == answer_start
