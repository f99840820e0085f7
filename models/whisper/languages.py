"""The languages that Whisper has tokens for."""

from runner.errors import UsageError

_TABLE = """
af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian
bg:bulgarian bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish
de:german el:greek en:english es:spanish et:estonian eu:basque fa:persian fi:finnish fo:faroese
fr:french gl:galician gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian
ht:haitian_creole hu:hungarian hy:armenian id:indonesian is:icelandic it:italian ja:japanese
jw:javanese ka:georgian kk:kazakh km:khmer kn:kannada ko:korean la:latin lb:luxembourgish
ln:lingala lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori mk:macedonian ml:malayalam
mn:mongolian mr:marathi ms:malay mt:maltese my:myanmar ne:nepali nl:dutch nn:nynorsk
no:norwegian oc:occitan pa:punjabi pl:polish ps:pashto pt:portuguese ro:romanian ru:russian
sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona so:somali sq:albanian
sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen
tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba
yue:cantonese zh:chinese
"""
# Code: English name.
LANGUAGES = dict(entry.replace("_", " ").split(":") for entry in _TABLE.split())
UNSPACED = frozenset({"ja", "lo", "my", "th", "yue", "zh"})  # written with no space between words

# Other names, and the codes that ISO 639 or a locale has in place of Whisper's.
_ALIASES = """
bokmal:no bokmål:no burmese:my castilian:es farsi:fa filipino:tl flemish:nl haitian:ht
letzeburgesch:lb mandarin:zh moldavian:ro moldovan:ro panjabi:pa pushto:ps sinhalese:si
valencian:ca cmn:zh fil:tl in:id iw:he ji:yi jv:jw mo:ro nb:no
"""
_CODES = {name: code for code, name in LANGUAGES.items()}
_CODES |= dict(entry.split(":") for entry in _ALIASES.split())


def language_code(language: str) -> str:
    """The code for a code, an English name, or a locale such as `pt-BR`."""
    name = language.strip().lower()
    stem = name.replace("_", "-").partition("-")[0]
    code = _CODES.get(name) or _CODES.get(stem, stem)
    if code not in LANGUAGES:
        raise UsageError(
            f"unknown language {language!r}; give a code such as de, or a name such as German"
        )
    return code
