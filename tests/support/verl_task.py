"""A reward, which verl loads from this file."""


def compute_score(solution_str, **_):
    return sum(map(str.isupper, solution_str)) / (1 + len(solution_str))
