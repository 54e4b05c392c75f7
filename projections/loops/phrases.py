"""The words by which a line of a log tells of a failed call or a retry, and what else it says.

Polars runs these patterns. `(?-u:\\b)` is its fast word boundary, which knows only ASCII.
"""

import re
from typing import NamedTuple

import polars as pl

from retryledger.domain.outcomes import Outcome, logged_outcome_of

READ = 700
"""The characters of a line that are looked at."""
_B = r"(?-u:\b)"


def _any(*lists: str) -> str:
    """Any of these alternatives, in any case. `<` and `>` stand for the edges of a word."""
    return "(?i:" + "|".join(lists).replace("<", _B).replace(">", _B) + ")"


# Each word of the lists below has one of these in it.
_STEMS = """err fail fatal critical severe warn wrn exception traceback retr try reconnect restart
    refus reject denied unable cannot can't couldn not timeout timed time-out deadline exceed lost
    reset closed broken hang disconnect unreach unavail unauth forbid conflict invalid expired limit
    many gateway econn resolution getaddr epipe eai_ enet backoff backing attempt status
    returned respon flood exhaust conect possível pudo
    fall falh échec Échec échou fehl gagal hata lỗi błąd intent reconect tenta versuch ulang
    шибк ШИБК удал овтор ереподкл омилк 失败 失敗 错误 錯誤 异常 異常 超时 无法 無法 断开 拒绝
    重试 重試 重连 重新 エラー リトライ 再試行 再接続 실패 오류 에러 재시도 재연결"""
STEMS = _STEMS.split()

_BAD_STATUS = r"<(http|status(.?code)?|returned|response|responded with)[ :=]+[45][0-9]{2}"
BAD_STATUS = _any(_BAD_STATUS)
_NETWORK = (
    r"<E(CONN\w+|TIMEDOUT|NOTFOUND|AI_AGAIN|PIPE|(HOST|NET)UNREACH)>|net::ERR_|hang up"
    r"|connection.{0,30}(refused|reset|lost|abort|broken)|lost connection|unreachable"
    r"|unknown.?host|no such host|name resolution|getaddrinfo|deadline exceeded"
    r"|timed out|time-?out(error|exception| after| while| waiting| exceeded| expired)"
    r"|too many requests|(rate.?limit\w*|quota) (exceeded|hit|reached)|rate.?limited|bad gateway"
    r"|service unavailable|<unauthori[sz]ed>|<forbidden>|<conflict:|session.{0,12}invalidated"
    r"|no route to host|link failure|max retries exceeded|clos.{0,20}<1006>"
    r"|flood.?wait|resource.exhausted|exceeded your.{0,12}quota"
    rf"|{_BAD_STATUS}( ?[^ \w.]|\.?$| from)|超时"
)
_MISHAPS = (
    r"<(connection|socket|websocket|stream).{0,30}closed|disconnect|time-?out>|no response|: EOF>"
    r"|<is (down|offline)>|(session|token).{0,12}(invalid|expired)|断开"
)
"""These tell of a failed call only in a warning or an error."""
_FAILED = (
    # "Failed" before a noun, as in "checking for failed jobs", tells of no failure.
    r"<fail(s|ed|ure|ing)?( (to|with|for|on|at|after|in|due|while|because|when|again|and)>"
    r"| ?[^ a-z]|$)"
    r"|error>|<err>|exception>|<(refused|rejected|denied|unavailable)>"
    r"|<(unable to|cannot|can't|could not|couldn't)>|<not (available|reachable|responding)"
    r"|no se pudo|não foi possível|impossible de"
    r"|<(erro|erreur|errore|fehler|fallo|falh(a|ou)|gagal|hata)>|falló|échec|échou|fehlgeschlagen"
    r"|lỗi|błąd|ошибк|не удал|помилк|失败|失敗|错误|錯誤|异常|異常|无法|無法|拒绝"
    r"|エラー|실패|오류|에러"
)
_RETRIES = (
    r"<re-?(try|connect)ing>|<(will|to|before) re-?(try|connect)>|<(try|trying) again>"
    r"|<re-?(try|connect(ion)?) ?(in |after |attempt|#|\(?[0-9]|\.\.|$)"
    r"|<restarting (the )?(consumer|connection|polling|stream)|<backing off>"
    r"|connect.{0,40}<attempt[ #]*[0-9]|<attempt[ #]*[0-9].{0,30}connect"
    r"|<(reintent|reconect|nouvelle tentative|tentando novamente|erneuter versuch|mencoba ulang)"
    r"|повторн\w+ (попыт|подключ)|повтор(яем|яю| через)|переподключ"
    r"|重试|重試|重连|重新连接|リトライ|再試行|再接続|재시도|재연결"
)
_COUNTED = r"<(attempt|intento|tentativ[ae]|versuch)[ #:=]*[0-9]"
_CALLS = (
    r"conn?ec?t|conn?ex|conness|verbind|koneksi|bağlan|kết nối|połącz"
    r"|expecting value: line 1|socket|<https?>|http[a-z]*(error|exception)|://|request"
    r"|<(fetch|send|poll|download|upload|dial|publish|subscrib|deliver|handshake)|api>|<api|rpc"
    r"|<(url|dns|ssl|tls|tcp|smtp|imap|ldap|mqtt|amqp)|network|proxy|gateway|upstream|<endpoint"
    r"|webhook|broker|redis|kafka|rabbit|axios|<status.{0,8}[45][0-9]{2}>|подключ|соедин|запрос"
    r"|отправ|сет[ьие]|连接|連接|連線|请求|請求|发送|调用|接口|接続|リクエスト|연결|요청|호출"
)
_PERHAPS_CALLS = (
    r"<(get(ting)?|retriev(e|ing)|receiv(e|ing)|sync\w*|ping|call(ing)?|regist(er|ering|ration)"
    r"|log ?in|auth\w*|token|refresh\w*|forward\w*|push\w*|scrap\w*|consum\w*|stream|host|server"
    r"|health\w*|heart.?beat|(get)?updates|mongo(db)?|obtener|enviar|buscar)>"
    r"|access denied for|insufficient.(balance|funds|credit)|(failed|error):? [45][0-9]{2}$"
    r"|abruf|senden|mengambil|récupér|получ|获取"
)
"""These speak of a call, unless the line goes on to name a fault in the program itself."""
_BUGS = (
    r"(type|key|name|attribute|value|index|syntax|reference|validation|import)error|nullpointer"
    r"|cannot read prop|is not (defined|a function)|no attribute|nonetype|validation failed"
    r"|no such (table|column|file)|unsupported operand|division"
)
_HARMLESS = (
    r".*(deprecat|will be removed|futurewarning).*"
    r"|<([0-9]{1,2}|no|zero|without) (errors?|failed|failures?|exceptions?)([,.;)]|$)"
    r"|<(0|no|zero|without) (errors?|fail\w*|exceptions?)>"
    r"|<\w*(errors?|err|fail\w*|exceptions?)[\"']?[:= ]+(0|null|none|nil|false|undefined|\[\]|\"\")"
    r"([^.\w ]|$| [^o])|<\w*(errors|failed|failures)[\"']?[:=] ?[0-9]{1,2}>|(失败|错误)\W*0"
    r"|<(error|exception).(rate|count|handler|log|report|monitor)"
    r"|<\w*(retry|timeout|reconnect)\w*[\"']?= ?\w+"
    r"|timed out.{0,12}no (new )?(updates|messages|events|data)|: retry after"
    r"|<(no|0) (new \w+|(\w+ )?(job|task|message|update|item|request)s)>.*(retry|try(ing)? again).*"
    r"|<retrying 0>|please (try again|retry)|^\S+\.rb:[0-9]+:in .[^']*'$"
    r"|(not (yet )?ready|still (process|pend|runn)ing|in progress).*"
)
_SEVERE = r"ERROR|ERR|ERRO|FATAL|CRITICAL|CRIT|SEVERE"
_WARNING, _DEBUG = r"WARNING|WARN|WRN", r"DEBUG|DBG|TRACE"
_LEVEL = rf"{_SEVERE}|{_WARNING}|{_DEBUG}|INFO|INF|NOTICE|LOG"
_SEPARATORS = r"[\s\]):|,-]*"
_PREFIX = (
    # What comes before a level is no prose: it has no two words in a row.
    rf"^\s*(?:(?:[!#-z|]|[!#-`|] +| +[!#-`|])*? *{_B}(?:{_LEVEL}){_B}(?:/[\w-]+)?"
    rf"|.{{0,20}}?[\[|] ?(?i:{_LEVEL}) *[\]|]"
    rf"|\W*(?i:{_LEVEL}):|.{{0,40}}?(?:lvl|level)=\w+ msg=)?{_SEPARATORS}"
    # Process ids, threads and loggers. An exception's name has a colon straight after it.
    r"(?:(?:[0-9]+ --- |\[[^\]]{0,70}\](?::| - )?|\([\w :.-]{1,40}\)"
    r"|[\w$]*(?:[.:][\w$<>/\[\]]+)+(?: +[:|-] |\s{2})|[\w.]+ +[|-] )\s*)*"
)
_PLACES = r"\s/\S+|[\w.]+\.(?:py|go|java|[jt]s|rs|rb|php|cs):[\w:]+"  # a path, or a line of code
_REASON = r"(?m)^[^\n]{0,24}?(?:[\w.$]*(?:Error|Exception|Timeout)[\w$]*[: ]|Caused by: )[^\n]*"

_UNIT = r"(?:ms|millisecond|s|sec|second|m|min|minute)s?"
_ATTEMPT = (
    rf"(?i){_B}(?:attempts?|try|tries|tryings|retry|retries|intento|tentativ[ae]|versuch)"
    rf"(?: number| count)?[ #:=(]*([0-9]{{1,9}})(?:[^0-9.a-z ]|\.?$|\.[^0-9]| [^ms0-9])"
    r"|\(([0-9]{1,9})/[0-9]+\)|(?:第|попытка) ?([0-9]{1,9})"
)
_WAIT = rf"(?i){_B}(?:in|after|for|waiting|wait|sleeping|delay)[ :=]+"
_WAIT += rf"([0-9]+(?:\.[0-9]+)?) ?({_UNIT}){_B}"
_URL = r"https?://[^\s\"'<>|\\]*[^\s\"'<>|\\.,:;)}\]]"
SUBJECT = (
    r"https?://[^\s\"'<>|\\?,]+|\s/[\w.~%@-]+(?:/[\w.~%@:-]+)*"
    rf"|(?i-u:{_B}(?:job|task|item|user|order|page|chat|message|file|record|product|video|row)"
    r"[ _]?(?:id)?[ #:='\"]+[\w-]*[0-9][\w-]*)(?:[ :,'\"]|$)"
    r"| for (?:[0-9]{6,}|[A-Z][A-Z0-9/_.-]{2,15})(?:[ :,]|$)"  # a long id, or a symbol
    r"|[a-z]+ (?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Za-z]*[0-9][0-9A-Za-z]{20,})"
)
"""What a sentence is about, where that tells one piece of work from another."""
EACH_TRY = r"^(?:request|trace|span|session|connection|id) "
"""A subject that is new on each try of the same work."""
RETRY_AFTER = r"(?i)retry.after\W{1,3}([0-9]{1,6})"


def _reason(continuation: pl.Expr) -> pl.Expr:
    """Of the lines after a message, the one that says most: a traceback's last error."""
    network, trouble = _any(_NETWORK), _any(_FAILED, _RETRIES)
    continuation = continuation.str.replace_all(r'(?m)^\s+(?:at |File ").*', "")
    error = continuation.str.extract_all(_REASON).list.last()
    return pl.coalesce(
        pl.when(error.str.contains(network)).then(error),
        continuation.str.extract(f"(?m)^.*{network}.*", 0),
        error,
        continuation.str.extract(rf"^\s*.*{trouble}.*", 0),
    )


MESSAGE = pl.col("message").str.head(READ)
SENTENCE = pl.concat_str(
    MESSAGE.str.replace(_PREFIX, "").str.strip_chars(),
    _reason(pl.col("continuation")).str.strip_chars().str.head(READ),
    separator=" | ",
    ignore_nulls=True,
).str.strip_chars_start(" |")
"""What a line says after its level, thread and logger, with the reason that follows it."""


def with_meaning(lines: pl.LazyFrame) -> pl.LazyFrame:
    """Add each line's `sentence`, and whether it `fails`, `retries`, and is `suspect` by itself."""

    def says(*lists: str) -> pl.Expr:
        return pl.col("words").str.contains(_any(*lists))

    def at_level(names: str) -> pl.Expr:
        line = pl.concat_str("level", MESSAGE, separator=" ", ignore_nulls=True)
        return line.str.contains(rf"^.{{0,90}}?{_B}(?:{names}){_B}|^\W*(?i:{names}){_B}")

    sentence, severe, network, fails = map(pl.col, ("sentence", "severe", "network", "fails"))
    # A URL's own words, as in `/errors?timeout=30`, say nothing of how the call went.
    words = sentence.str.replace(r'\{"exception":.*', "")  # a dump of the stack
    words = words.str.replace_all(r"https?://\S+", " url ").str.replace_all(_PLACES, " ")
    call = network | says(_CALLS) | (says(_PERHAPS_CALLS) & ~says(_BUGS))
    return (
        lines.with_columns(sentence=SENTENCE)
        .with_columns(
            words=words.str.replace_all(_any(_HARMLESS), " "),
            severe=at_level(_SEVERE) & ~sentence.str.contains(_any(_HARMLESS)),
        )
        .with_columns(network=says(_NETWORK) | (says(_MISHAPS) & (severe | at_level(_WARNING))))
        .with_columns(fails=network | severe | (says(_FAILED) & ~at_level(_DEBUG)))
        .with_columns(retries=says(_RETRIES, _COUNTED), suspect=says(_RETRIES) | (fails & call))
    )


def counts(sentence: pl.Expr) -> dict[str, pl.Expr]:
    """The number of the `attempt`, and the seconds of the `wait` before the next."""
    number, pause = (sentence.str.extract_groups(it).struct for it in (_ATTEMPT, _WAIT))
    unit = pause[1].str.to_lowercase()
    scale = pl.when(unit.str.contains("^(ms|mil)")).then(0.001).when(unit.str.starts_with("m"))
    return {
        "attempt": pl.coalesce(number[index] for index in range(3)).cast(pl.Int32),
        "wait": pause[0].cast(pl.Float64) * scale.then(60).otherwise(1),
    }


class MentionedCall(NamedTuple):
    method: str | None
    url: str | None
    status: int | None
    outcome: Outcome


_METHOD = r"\b(GET|HEAD|POST|PUT|PATCH|DELETE)\b"
_POOL = re.compile(r"(HTTPS?)ConnectionPool\(host='([^']+)', port=(\d+)\).*?with url: (/\S*)")
_PATH = re.compile(rf"(?:{_METHOD}|\burl[:=]|\bpath[:=]|error:|\bfor|\bto) ?\"?(/\w[^\s\"',)]*)")
_STATUS = re.compile(
    r"(?i)(?:\bHTTP(?:/[\d.]+| error)?|status(?:.?code)?|\bcode|error|failed|returned|response"
    r"|\bgot)[\s:='\"(\[]{1,4}([45]\d\d)\b(?![.:]\d| ?ms)"
    r"|(?<![.:\d])\b([45]\d\d)[ :,]+\(?(?:client error|server error|bad |unauth|forbid|not found"
    r"|conflict|too many|internal|service un|gateway)|\(([45]\d\d)\)"
)


def call_in(sentence: str) -> MentionedCall:
    """What a sentence says of the call that failed. The URL is not masked."""
    url = None
    if pool := _POOL.search(sentence):
        url = f"{pool[1].lower()}://{pool[2]}:{pool[3]}{pool[4]}"
    else:
        # An error often ends with a link to its own documentation.
        links = (found[0] for found in re.finditer(_URL, sentence))
        url = next(
            (it for it in links if not re.search(r"(?i)docs?\b|//developers?\.|sqlalche", it)), None
        )
    if url is None and (path := _PATH.search(sentence)):
        url = path[2].rstrip(".:")
    method, code = re.search(_METHOD, sentence), _STATUS.search(sentence)
    status = int(code[code.lastindex or 0]) if code else None
    outcome = logged_outcome_of(status) if status else Outcome.UNEXPECTED
    return MentionedCall(method[1] if method else None, url, status, outcome)
