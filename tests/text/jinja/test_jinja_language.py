"""Snippets render as Jinja2 renders them under transformers' settings, and fail where it fails."""

import itertools
import random
import unicodedata
import warnings

import pytest

VARIABLES = {
    "s": "  Héllo, wörld 🦙\n",
    "n": 7,
    "nothing": None,
    "numbers": [3, 1, 2],
    "words": ["b", "A", "c", "a"],
    "d": {"z": 1, "a": [1.5, None, True], "items": "own", "B": {"x": "it's"}},
    "people": [{"name": "Bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "al", "age": 20}, {"name": "Cy", "age": 30}],
    "awkward": "<a href='x'>&\"\\ \n\r\t\b\f\x00\x1f\x7f\x85\xa0\u200b\u2028中文🦙\U000e0001",
    "floats": [0.0, -0.0, 1.0, 0.1, 1e15, 1e16, 1.5e300, 1e-4, 1e-5, 123456789.125, 5e-324],
    "big": [2**64 - 1, -(2**63)],
}

# One a line. Each is printed as {{ expression }}.
EXPRESSIONS = r"""
none, true, False, 1_000, 1.5e3, 2E-2, 'a' "b", (), (1,), [1, 'a',], {'a': 1, 2: {'b': [none]}, 'a': 3}
'\n\t\\\'\"\x41\101\u00e9\U0001F999\q\é\0'
d, [awkward], floats, big, ["it's", 'a "b"'], [missing], d.keys(), d.values(), d.B.items()
1 + 2 * 3 ** 2, 2 ** 3 ** 2, -2 ** 2, 1 - -1, +n, -true, true + true, 2 ** -1, 2 ** 100, big[0] + 1, -0.0
7 / 2, 7 // 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 4 / 2, 1 // 0.1
'a' ~ 1 ~ none ~ missing ~ [1], 'ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,), 1 ~ 2 * 3
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0 == true, 'é' > 'z', [1, 2] < [1, 3], [1] <= [1], (1,) == [1], none == none, 2 >= 3
d == d.copy(), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, {'a': 1} == {'a': 2}, missing == other, missing == none
'ö' in s, 'z' in d, 1 not in numbers, 1 in missing, missing in d, missing in numbers, '' in '', not 1 in numbers
0 or '' or 'x', 1 and [] and 2, not missing, not [], not {}, not 0.0, none or missing
1 if n else 2, (1 if not n) is defined, 1 if false else 2 if false else 3
s[2], s[-2], s[99], s[3:8], s[::-1], s[::3], s[-3:], s[8:2:-2], s[5:2], s[:99], s[-99:2], s[none:true]
numbers[-1], numbers[3], numbers[1:], numbers[::-1], numbers.0, people.0.pet.kind, (1, 2, 3)[1:], numbers['x']
d.items is callable, d['items'], d['keys'] is callable, d.missing, d[0], nothing.x, n[0], s.title is defined, s.role
d.update is defined, numbers.append is defined, d.get('z'), d.get('y'), d.get('y', 2), {1: 'a'}[1.0], d[[]]
s.strip(), s.lstrip(), s.rstrip(), s.strip(' \n🦙H'), s.rstrip(none), '\u3000\x1c\x85a\u200b'.strip(), s.strip('')
s.split(), s.split(','), s.split(none, 1), s.rsplit(none, 1), 'a,,b,'.split(','), ''.split(), ''.split(',')
'aaa'.rsplit('aa'), 'a.b.c'.rsplit('.', 1), 'a.b.c'.split('.', maxsplit=1), 'a b'.split(' ', 0), 'éxé'.rsplit('é')
'a\r\nb\n\nc\u2028d\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()
s.replace('l', 'LL'), s.replace('l', '', 1), 'é🦙'.replace('', '-'), ''.replace('', 'x'), 'ab'.replace('', '-', 2)
s.startswith('  H'), s.endswith(('x', '\n')), s.startswith(()), s.removeprefix('  '), s.removesuffix('x')
s.find('w'), s.find('x'), s.rfind('l'), s.index('🦙'), s.rindex('o'), s.find('l', 6), s.find('', 99), s.find('l', -6)
s.count('l'), s.count(''), 'aaa'.count('aa'), '-'.join(words), ', '.join('ab'), numbers.index(2), words.count('a')
s.upper(), s.lower(), "they're o'k x1y".title(), 'hELLO wORLD'.capitalize(), 'ΟΔΟΣ Σ ΑΣ.Α'.lower()
'Straße ﬁn'.upper()
'{} and {}'.format(1, 'b'), '{1}{0}{x}{{}}'.format('a', [1], x=none), '%s %d%% %r' % ('a', 2.9, 'b'), '%s' % [1]
'%s-%s' | format(1, 2), s | trim, 'xax' | trim('x'), n | trim, missing | trim, nothing | upper, s | lower
"it's a (b)c-d éÉ" | title, 'aB' | capitalize, n | replace(7, 8), 'aaa' | replace('a', 'b', 2), d | string
'a\nb\n\nc\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\r\nb' | indent('> ', first=true), '' | indent
awkward | e, '<' + '<' | safe + '>', '<' ~ '<' | safe, '<' | safe | e, ('<' | safe | trim | string) + '&'
d | tojson, awkward | tojson, floats | tojson, big | tojson, (1, 'a') | tojson, {1: 2, none: 3, 1.5: 4} | tojson
d | tojson(indent=2), d | tojson(indent=0), [[], {}] | tojson(indent='\t'), awkward | tojson(true)
d | tojson(sort_keys=true, separators=(',', ':')), d | tojson(ensure_ascii=false, indent=none), 'inf' | float | tojson
' 42 ' | int, '4.9' | int, -4.9 | int, 'x' | int, 'x' | int(5), nothing | int, true | int, '+1e2' | float, [] | float
-3 | abs, -2.5 | abs, true | abs, numbers | sum, people | sum('age', 1), numbers | min, words | max, [] | max
s | length, d | count, missing | length, d.keys() | length, s | first, d | last, [] | first, missing | last, 'aé' | list
missing | default('x'), nothing | d('x'), '' | default('x', true), missing | default, 0 | default(1, boolean=true)
numbers | join, people | join(', ', attribute='name'), d | join('|'), [none, missing, 1.0] | join(0)
words | sort, words | sort(true), words | sort(case_sensitive=true), people | sort(attribute='age', reverse=true)
[d, d] | sort, d | dictsort, d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value'), d | dictsort(reverse=true)
words | unique | list, people | unique(attribute='age') | list, people | max(attribute='age'), s | reverse
numbers | reverse | list, numbers | select | reverse, d | items | list, missing | items | list
words | map('upper') | list, words | map('replace', 'a', 'x') | join
people | map(attribute='pet.kind', default='-') | list
numbers | select('odd') | list, numbers | reject('>', 1) | list, [0, 1, ''] | select | list, nothing | select | list
people | selectattr('pet') | list, people | rejectattr('age', 'equalto', 30) | first
words | select('in', 'abc') | list
not ([] | select), [] | select is sequence, [] | select is iterable, (numbers | select)[0], 2 in numbers | select
range(3) | list, range(5, 0, -2) | list, range(2, 1) | list, range(9)[2], range(4) | length, dict(a=1), dict(d, z=2)
n is odd, n is even, n is divisibleby 7, n is in [7], n is not eq 7, n is ge(7)
nothing is sameas none, 1 is sameas true
'ab' is lower, 'aB' is lower, 'AB1' is upper, '1' is upper, d is sameas d, [] is sameas []
strftime_now('%Y-%m %B %% %z.') | length, strftime_now('%-m') | int > 0, strftime_now is defined, namespace(a=1)['a']
""".strip().splitlines()

KINDS = [
    "defined",
    "undefined",
    "none",
    "string",
    "mapping",
    "iterable",
    "sequence",
    "callable",
    "boolean",
    "true",
    "false",
    "number",
    "integer",
    "float",
]
SUBJECTS = [
    "missing",
    "nothing",
    "true",
    "false",
    "0",
    "1.5",
    "s",
    "numbers",
    "d",
    "d.keys()",
    "range(1)",
    "range",
    "(1,)",
]

STATEMENTS = [
    "{% for x in numbers %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}"
    "{{ loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop.depth }}{% endfor %}",
    "{% for x in numbers if x > 1 %}{{ x, loop.index, loop.last, loop.length }}{% endfor %}",
    "{% set ns = namespace(done=false) %}"
    "{% for x in numbers if not ns.done %}{{ x }}{% set ns.done = x == 1 %}{% endfor %}",
    "{% for k, v in d.B.items() %}{{ k }}={{ v }}{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ a ~ c }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in 'é🦙' %}[{{ x }}]{% else %}b{% endfor %}{{ x }}",
    "{% for x in numbers %}{% if x == 3 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in numbers %}{{ x }}{% break %}{% else %}else{% endfor %}",
    "{% for a in [1, 2] %}{% for b in [1, 2] if loop.first %}{{ loop.index }}{% break %}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% set x = 1 %}{% for i in numbers %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}{{ x }}",
    "{% for i in numbers %}{% if loop.first %}{% set y = 1 %}{% endif %}[{{ y }}]{% endfor %}",
    "{% if n %}{% set n = 1 %}{% endif %}{{ n }}{% set a, b = 1, 2 %}{{ a + b }}",
    "{% set ns = namespace({'a': ''}, b=1) %}{% for w in words %}{% set ns.a = ns.a + w %}{% endfor %}"
    "{{ ns.a, ns.b, ns.c }}",
    "{% set a = s + 'x' %}{% set b = a + 'y' %}{% set c = a + 'z' %}{{ a, b, c, b + b }}",
    "{% set g = numbers | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set t %} a{{ n }} {% set n = 0 %}{% endset %}{{ t, n }}{% set u | trim | upper %} b {% endset %}{{ u }}",
    "{% filter upper | replace('A', 'b') %}a{% filter trim %} c {% endfilter %}{% endfilter %}",
    "{% with n = 1, m = n %}{{ n, m }}{% endwith %}{{ n, m }}",
    "{% generation %}\n{{ n }}{% set n = 1 %}\n{% endgeneration %}\n{{ n }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c, n }}{% endmacro %}{{ m(1) + m(c=2, a=3) + m() }}",
    "{% macro f(k) %}{{ k }}{% if k %}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(100) }}",
    "{% macro m() %}{{ x, late }}{% set n = 0 %}{% endmacro %}"
    "{% set late = 1 %}{% for x in [1] %}{{ m() }}{% endfor %}{{ n }}",
    "{% set ns = namespace() %}{% set ns.me = ns %}{{ ns.me.me is sameas ns }}",
    "{% if false %}{{ n | no_such_filter }}{% endif %}{% if n: %}a{% else: %}b{% endif %}",
    "{ a } {{ {'a': {'b': '}}'}} }} %} {{ '{% x %}' }} {",
    "{{ 'a\r\nb\rc\\\nd' }}\r\n  {% if true %}\r\nx\r\n  {% endif %}\r\ny\r\n\r\n",
    "",
]

FAILURES = [
    *(
        "{{ " + expression + " }}"
        for expression in """
        missing.x; missing[0]; missing(); missing + 1; missing[1:]; missing | int; missing | tojson; missing < 1; -s
        'a' + 1; 'a' + none; 'a' + d; [1] + (1,); 1 / 0; 1 % 0; 1 < 'a'; 1 in s; 1 in n; [] in d; n(); nothing[1:]
        s[::0]
        nothing | length; nothing | list; numbers | select | length; numbers | select | last; numbers | select | tojson
        s | items | list; n | indent; [1, 'a'] | sort; s | dictsort; s | trim(1, 2); s | tojson(x=1); numbers.append(1)
        s.split(''); s.index('x'); s.strip(1); '-'.join([1]); '{'.format(); '{}'.format(); '%s %s' % 1; '%' % ()
        'a' % 1
        range(100001); range(1, 2, 0); raise_exception('no'); n | no_such_filter; n is no_such_test; nothing.strip()
        ; 1 +; (1; [1; 1 2; a.; a[]; f(a=1, 2); '\\x4'; 'a; a ? b; a not b
        """.strip()
        .replace("\n", ";")
        .split(";")
    ),
    "{% for x in nothing %}{% endfor %}",
    "{% for a, b in [[1]] %}{% endfor %}",
    "{% set d.x = 1 %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% for x in [1] %}{% macro m() %}{% break %}{% endmacro %}{% endfor %}",
    *("{% break %}", "{% if n %}", "{% endif %}", "{% if n %}{% endfor %}", "{% do n %}", "{{ n", "{# a", "{% raw %}a"),
]


@pytest.fixture(scope="module")
def jinja2():
    from transformers.utils.chat_template_utils import _compile_jinja_template

    def run(source, variables=VARIABLES):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the escapes that Python leaves as they are
            return _compile_jinja_template(source).render(variables)

    return run


def snippet(source, variables=VARIABLES):
    return {"source": source, "variables": variables}


def assert_same(render, jinja2, sources):
    for source, result in zip(sources, render(*map(snippet, sources)), strict=True):
        assert result == {"text": jinja2(source)}, source


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_expression_prints_as_in_jinja2(render, jinja2, expression):
    assert_same(render, jinja2, ["{{ " + expression + " }}"])


@pytest.mark.parametrize("source", STATEMENTS, ids=range(len(STATEMENTS)))
def test_statement_runs_as_in_jinja2(render, jinja2, source):
    assert_same(render, jinja2, [source])


def test_every_type_passes_the_same_tests(render, jinja2):
    assert_same(render, jinja2, [f"{{{{ {subject} is {kind} }}}}" for subject in SUBJECTS for kind in KINDS])


def test_what_jinja2_refuses_is_refused_with_its_line(render, jinja2):
    for source, result in zip(FAILURES, render(*(snippet("\n\n" + source) for source in FAILURES)), strict=True):
        with pytest.raises(Exception):  # noqa: B017, PT011 (Python's own errors, of many types)
            jinja2(source)
        assert result.get("error", "").startswith("snippet, line 3: "), source


def test_slices_match_for_every_bound(render, jinja2):
    bounds = ["", -5, -2, -1, 0, 1, 3, 5]
    slices = [f"[{start}:{stop}:{step}]" for start, stop, step in itertools.product(bounds, bounds, ["", -2, -1, 3])]
    assert_same(render, jinja2, [f"{{{{ 'aé中🦙'{part}, numbers{part} }}}}" for part in slices])


def test_white_space_around_tags_matches(render, jinja2):
    generator = random.Random(1)

    def gap():
        return "".join(generator.choices([" ", "\t", "\n", "\r\n", "\r", "\xa0", "x"], k=generator.randrange(4)))

    def tag(body, opening="{%", closing="%}", last_signs=("", "", "-", "+")):
        return opening + generator.choice(["", "", "-", "+"]) + body + generator.choice(last_signs) + closing + gap()

    pieces = [
        lambda: tag(" if true ") + tag(" endif "),
        lambda: tag(" note ", "{#", "#}"),
        lambda: tag(" n ", "{{", "}}", ("", "-")),
        lambda: tag(" raw ", last_signs=("", "-")) + "{{ n }}" + gap() + tag(" endraw "),
    ]
    sources = [gap() + "".join(piece() for piece in generator.choices(pieces, k=3)) for _ in range(500)]
    assert_same(render, jinja2, sources)


def test_case_and_repr_match_for_every_character(render, jinja2):
    """Unicode 3.2's characters, which every Python and utf8proc know, less the ideographs and private ones."""
    characters = [chr(c) for c in range(0x10500) if unicodedata.ucd_3_2_0.category(chr(c)) not in ("Cn", "Cs", "Co")]
    variables = {"all": [c for c in characters if not "\u3400" <= c <= "\ud7ff"]}
    source = "{% for c in all %}{{ [c, c.upper(), c.lower(), c.capitalize(), c.strip()] }}\n{% endfor %}"
    [result] = render(snippet(source, variables))
    pairs = zip(result["text"].split("\n"), jinja2(source, variables).split("\n"), strict=True)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("{% include 'a' %}", "'include'"),
        ("{% call m() %}{% endcall %}", "'call'"),
        ("{% for x in [] recursive %}{% endfor %}", "'recursive'"),
        ("{% macro m() %}{{ varargs }}{% endmacro %}{{ m() }}", "'varargs'"),
        ("{{ range(*[1]) }}", "'*'"),
        ("{{ s | wordwrap }}", "'wordwrap'"),
        ("{{ s is escaped }}", "'escaped'"),
        ("{{ s.zfill(3) }}", "'zfill'"),
        ("{{ cycler(1) }}", "'cycler'"),
        ("{{ '%5d' % 1 }}", "%5"),
        ("{{ '{:5}'.format(1) }}", "{:5}"),
        ("{{ numbers | select }}", "a generator"),
        ("{{ 2 ** 200 }}", "2**120"),
    ],
)
def test_unsupported_construct_is_refused_by_name(render, source, name):
    [result] = render(snippet("{# one #}\r\n{{ 'two\n' }}" + source))
    assert result["error"].startswith("snippet, line 3: ")
    assert name in result["error"]
    assert "not supported" in result["error"]


def repeated(start, step, times=1000):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    )


RUNAWAYS = {
    "loops": ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    "recursion": ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"),
    "output": ("{% set t = 'x' * 99999 %}{% for a in range(99999) %}{{ t }}{% endfor %}", "64 MiB"),
    "string": (repeated("'x'", "ns.x + ns.x"), "64 MiB"),
    "list": ("{{ [1] * 10 ** 15 }}", "steps"),
    "empty string": ("{{ '' * 10 ** 15 }}", "steps"),
    "nested value": (repeated("[]", "[ns.x]"), "levels deep"),
    "shared value": (repeated("'x' * 999", "[ns.x, ns.x]", 99) + "{{ ns.x | tojson }}", "64 MiB"),
    "brackets": ("{{ " + "(" * 99999 + " }}", "levels deep"),
    "signs": ("{{ " + "- not " * 99999 + " }}", "line 1"),
    "attributes": ("{{ a" + ".b" * 99999 + " }}", "levels deep"),
    "blocks": ("{% if 1 %}" * 99999, "levels deep"),
    "source": ("x" * (2**20 + 1), "1 MiB"),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_runaway_template_is_an_error(render, name):
    source, limit = RUNAWAYS[name]
    assert limit in render(snippet(source))[0]["error"]


def test_growing_a_string_takes_linear_work(render):
    """Copying it on each pass would be 500 GB of work, far past the limit on steps."""
    assert render(snippet(repeated("''", "ns.x + '" + "x" * 100 + "'", 100_000) + "{{ ns.x | length }}")) == [
        {"text": "10000000"}
    ]
