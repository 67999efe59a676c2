"""How a character is read when it stands as a word by itself. The tables are model-labelled.

Most readings of a polyphone occur only inside words, which the lexicon covers. For the rest the
neighbouring words decide, and where they cannot, a model does.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from reward_server.text.mandarin.lexicon import character_readings
from reward_server.text.mandarin.segmenter import Word

# These stand for the neighbours that are not Chinese words.
CLAUSE_EDGE = Word("", "edge")
ANY_NUMBER = Word("0", "m")
FOREIGN_WORD = Word("a", "n")

# The readings that a character can have when it stands alone.
_ALONE = {
    entry[0]: tuple(entry[1:].split("/"))
    for entry in """
    为wei4/wei2 重zhong4/chong2 种zhong3/zhong4 干gan4/gan1 教jiao1/jiao4 数shu4/shu3 倒dao3/dao4
    背bei4/bei1 弹tan2/dan4 调tiao2/diao4 转zhuan3/zhuan4 传chuan2/zhuan4 差cha4/cha1 假jia3/jia4
    空kong1/kong4 量liang4/liang2 朝chao2 藏cang2/zang4 降jiang4/xiang2 盛sheng4/cheng2 乐le4/yue4
    觉jue2/jiao4 系xi4/ji4 卷juan3/juan4 吐tu3/tu4 炸zha4/zha2 薄bao2/bo2 血xue4/xie3/xue3
    熟shu2/shou2 谁shei2/shui2 这zhe4/zhei4 那na4/nei4 哪na3/nei3/na5 当dang1/dang4 处chu4/chu3
    中zhong1/zhong4 分fen1/fen4 间jian1 应ying1/ying4 场chang3/chang2 切qie1/qie4 尽jin4/jin3
    曲qu3/qu1 露lu4/lou4 斗dou4/dou3 挑tiao1/tiao3 圈quan1/juan4 冲chong1/chong4 扇shan4/shan1
    撒sa1/sa3 涨zhang3/zhang4 塞sai1/sai4 缝feng2/feng4 钉ding1/ding4 磨mo2/mo4 铺pu1/pu4
    担dan1/dan4 划hua2/hua4 折zhe2/she2 称cheng1/chen4 散san4/san3 落luo4/la4/lao4 没mei2
    结jie2/jie1 闷men1/men4 蒙meng2/meng1/meng3 抹mo3/ma1 晃huang4/huang3 挨ai1/ai2 钻zuan1/zuan4
    凉liang2/liang4 晕yun1/yun4 扎zha1/za1 剥bo1/bao1 削xiao1/xue1 壳ke2/qiao4 载zai4/zai3
    供gong1/gong4 曾ceng2/zeng1 单dan1/shan4 解jie3/xie4 仇chou2/qiu2 区qu1/ou1 朴pu3/piao2
    查cha2/zha1 任ren4/ren2 华hua2/hua4 率lv4/shuai4 佛fo2 脏zang1 哄hong3/hong1 呛qiang1/qiang4
    拧ning2/ning3 劈pi1/pi3 漂piao1/piao3 泊bo2/po1 旋xuan2/xuan4 待dai4/dai1 奔ben1/ben4
    宿su4/xiu3 刨pao2/bao4 扒ba1/pa2 粘zhan1/nian2 泡pao4 似si4/shi4 咽yan4/yan1 扫sao3 吓xia4
    个ge4/ge5 过guo4/guo5 上shang4/shang5 里li3/li5 下xia4/xia5 来lai2/lai5 去qu4/qu5 子zi5/zi3
    头tou2/tou5 啊a5/a1/a4/ya5 呀ya5/ya1 啦la5/la1 哦o4/o2/o5 喔o1/o5/wo1 噢o1/o4 哟yo5/yo1/you1
    呦yo5/yo1/you1 嗯n2/n4/en4/en1 哇wa1/wa5 嘛ma5/ma2 咯lo5/ge1 喽lou5/lo5 哎ai1/ai4 唉ai4/ai1
    诶ei2/ei4 勒le4/lei1 妳ni3 幺yao1
    """.split()  # noqa: SIM905
}


# Speakers differ over these, or they are particles, which the model's written sentences lack.
_MODEL_DOES_NOT_DECIDE = frozenset(
    "的得地了着没一不儿血熟谁这那哪薄剥削壳露个过上里下来去子头啊呀啦哦喔噢哟呦嗯哇嘛咯喽哎唉诶吗吧呢么"
)


class _RoleReadings(NamedTuple):
    """A character's readings in each role. A role that does not decide them is left empty."""

    verb: tuple[str, ...] = ()
    noun: tuple[str, ...] = ()  # or measure word
    adjective: tuple[str, ...] = ()


_BY_ROLE = {
    "种": _RoleReadings(verb=("zhong4",), noun=("zhong3",)),
    "数": _RoleReadings(verb=("shu3",), noun=("shu4",)),
    "重": _RoleReadings(verb=("chong2", "zhong4"), adjective=("zhong4",)),
    "弹": _RoleReadings(verb=("tan2",), noun=("dan4",), adjective=("tan2",)),
    "量": _RoleReadings(verb=("liang2",), noun=("liang4",)),
    "藏": _RoleReadings(verb=("cang2",)),
    "传": _RoleReadings(verb=("chuan2",), noun=("zhuan4",)),
    "盛": _RoleReadings(verb=("cheng2",), adjective=("sheng4",)),
    "扇": _RoleReadings(verb=("shan1",), noun=("shan4",)),
    "缝": _RoleReadings(verb=("feng2",), noun=("feng4",)),
    "担": _RoleReadings(verb=("dan1",), noun=("dan4",)),
    "处": _RoleReadings(verb=("chu3",), noun=("chu4",)),
    "教": _RoleReadings(verb=("jiao1",), noun=("jiao4",)),
    "假": _RoleReadings(noun=("jia4", "jia3"), adjective=("jia3",)),
    "干": _RoleReadings(adjective=("gan1",)),
    "空": _RoleReadings(adjective=("kong1",)),
    "差": _RoleReadings(verb=("cha4",), adjective=("cha4",)),
    "乐": _RoleReadings(verb=("le4",), adjective=("le4",)),
    "铺": _RoleReadings(verb=("pu1",), noun=("pu4",)),
    "背": _RoleReadings(noun=("bei4",), adjective=("bei4",)),
    "凉": _RoleReadings(adjective=("liang2",)),
}
_PRONOUNS = frozenset([*"我你您他她它", "我们", "你们", "他们", "她们", "咱们"])
_INTENSIFIERS = frozenset(
    [*"很太更最真挺多好较越够超", "这么", "那么", "非常", "特别", "比较", "有点"]
)
_DETERMINERS = frozenset("这那哪每几两半")
_NUMERALS = frozenset("0一二两三四五六七八九十百千万几")
_MODALS_AND_ADVERBS = frozenset([*"就还也都总可非又才是想要会能没", "必须", "可能", "应该"])
_BEFORE_VERBS = _PRONOUNS | _MODALS_AND_ADVERBS | frozenset("不在去再请")


def _precedes_measure_word(word: Word) -> bool:
    return word.text[-1:] in _NUMERALS or word.text in _DETERMINERS


def _read_de(before: Word, after: Word) -> tuple[str, ...]:
    """得 is the particle after a verb or adjective, else "must" before a verb, else "obtain"."""
    starts_predicate = (
        before is CLAUSE_EDGE
        or before.text in _MODALS_AND_ADVERBS
        or before.pos in ("r", "d", "c", "t", "nr")
    )
    if starts_predicate:
        if after is CLAUSE_EDGE or after.text.startswith(("了", "过", "到")):
            return ("de2",)
        if after.pos.startswith(("n", "m", "x")):
            return ("de2", "dei3")
        return ("dei3",)

    follows_verb = before.pos.startswith(("v", "a", "z", "i")) and before.pos != "vn"
    # A verb is often tagged as a noun, so a complement of degree decides it too.
    if follows_verb or after.text in _INTENSIFIERS or after.text == "不":
        return ("de5",)
    return ("de5", "dei3", "de2")


def _read_di(before: Word, after: Word) -> tuple[str, ...]:
    """地 is the particle after a manner and before a verb, else "ground"."""
    if before is CLAUSE_EDGE or after is CLAUSE_EDGE:
        return ("di4",)
    if before.text == "的" or before.pos in ("p", "q"):
        return ("di4",)
    follows_manner = before.pos.startswith(("a", "d", "z", "i")) and len(before.text) > 1
    if follows_manner and after.text != "的":
        return ("de5",)
    return ("de5", "di4")


def _read_chang(before: Word, after: Word) -> tuple[str, ...]:
    """长 is "grow" before a complement, and "long" after an intensifier or before a number."""
    if after.text.startswith(("得", "出", "满", "成", "着")):
        return ("zhang3",)
    if before.text in _INTENSIFIERS or after is ANY_NUMBER:
        return ("chang2",)
    return ("chang2", "zhang3")


def _read_hai(before: Word, after: Word) -> tuple[str, ...]:
    """还 is "give back" before an object or at the end of a clause, else "still"."""
    if after.text.startswith("给"):
        return ("huan2", "hai2")
    if after is CLAUSE_EDGE or after.text.startswith(("了", "回", "清", "钱", "债")):
        return ("huan2",)
    if after.text in _PRONOUNS or (len(after.text) == 1 and after.pos == "n"):
        return ("huan2",)
    if after.pos.startswith(("n", "r", "m", "u", "x")):
        return ("hai2", "huan2")
    return ("hai2",)


def _read_wei(before: Word, after: Word) -> tuple[str, ...]:
    """为 is "for" at the head of a phrase, but "as" or "is" after a verb or before a number."""
    if after is ANY_NUMBER:
        return ("wei2",)
    if before is CLAUSE_EDGE or before.text in _PRONOUNS or before.text in _MODALS_AND_ADVERBS:
        return ("wei4",)
    return _ALONE["为"]


def _read_zhi(before: Word, after: Word) -> tuple[str, ...]:
    """只 is a measure word after a number or a determiner, else "only"."""
    if before.text in ("这", "那") or before.pos == "v":  # 这只猫 or 这只能; 有只猫 or 他说只要
        return ("zhi1", "zhi3")
    return ("zhi1",) if _precedes_measure_word(before) else ("zhi3",)


def _read_xing(before: Word, after: Word) -> tuple[str, ...]:
    """行 may be "row" after a number or a determiner."""
    return ("hang2", "xing2") if _precedes_measure_word(before) else ("xing2",)


def _read_le(before: Word, after: Word) -> tuple[str, ...]:
    """了 is the particle, but may be a complement after 不 or 得, as in 吃不了."""
    return ("le5", "liao3") if before.text.endswith(("不", "得")) else ("le5",)


def _read_zhe(before: Word, after: Word) -> tuple[str, ...]:
    """着 is the particle, but may be a complement, as in 睡不着 and 睡着了."""
    if before.text.endswith(("不", "得")) or after.text == "了":
        return ("zhao2", "zhe5")
    return ("zhe5",)


def _read_by_role(character: str, before: Word, after: Word) -> tuple[str, ...]:
    by_role = _BY_ROLE[character]
    readings: tuple[str, ...] = ()
    if before.text in _INTENSIFIERS:
        readings = by_role.adjective
    elif _precedes_measure_word(before) or before.text in ("的", "个", "各"):
        if before.text != "一":  # 一数 may be a verb too.
            readings = by_role.noun
    elif _is_verb_between(before, after):
        readings = by_role.verb
    return readings or _ALONE[character]


def _is_verb_between(before: Word, after: Word) -> bool:
    if after.text.startswith(("了", "着", "过", "一", "完", "起")):
        return True
    return before.text in _BEFORE_VERBS and after.pos.startswith(("n", "r", "v"))


_RULES: dict[str, Callable[[Word, Word], tuple[str, ...]]] = {
    "得": _read_de,
    "地": _read_di,
    "长": _read_chang,
    "还": _read_hai,
    "为": _read_wei,
    "只": _read_zhi,
    "行": _read_xing,
    "了": _read_le,
    "着": _read_zhe,
    **{character: partial(_read_by_role, character) for character in _BY_ROLE},
}
READ_BY_NEIGHBOURS = frozenset(_RULES)


def lone_readings(
    character: str,
    before: Word,
    after: Word,
    by_model: Callable[..., tuple[str, ...]] | None = None,
) -> tuple[str, ...]:
    """Return the valid readings of a character that stands alone between these two words.

    `by_model` is `LikelyReadings.at`, for its place. A character with no known reading stands
    for itself.
    """
    if character in _RULES:
        by_rule = _RULES[character](before, after)
    else:
        by_rule = _ALONE.get(character) or character_readings(character)[:1] or (character,)
    is_settled = character in _MODEL_DOES_NOT_DECIDE or (character in _RULES and len(by_rule) == 1)
    if is_settled or by_model is None:
        return by_rule
    return by_model(by_rule, is_listed=character in _RULES or character in _ALONE)


def possible_readings(character: str) -> set[str]:
    """Return the readings that a character could have alone, in a context that is not known."""
    commonest = character_readings(character)[:1]
    return {*lone_readings(character, FOREIGN_WORD, FOREIGN_WORD), *commonest}
