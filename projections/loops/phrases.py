"""The words by which a line of a log tells of a failed call or a retry, and what else it says.

Polars runs these patterns. `(?-u:\\b)` is its fast word boundary, which knows only ASCII.
"""

import re
from typing import NamedTuple

import polars as pl

from retryledger.domain.outcomes import Outcome, logged_outcome_of

_B = r"(?-u:\b)"


def _any(*lists: str) -> str:
    """Any of these alternatives, in any case. `<` and `>` stand for the edges of a word."""
    return "(?i:" + "|".join(lists).replace("<", _B).replace(">", _B) + ")"


# Each word of the lists below has one of these in it.
_STEMS = """err fail fatal critical severe warn exception traceback retr try reconnect restart
    refus reject denied unable cannot can't couldn not timeout timed time-out deadline exceed lost
    reset closed broken hang disconnect unreach unavail unauth forbid conflict invalid expired limit
    many gateway econn epipe eai_ ehost enet backoff backing attempt
    fall falh chec chou fehl gagal hata lỗi błąd intent tenta versuch ulang
    шибк ШИБК удал овтор омилк 失败 失敗 错误 錯誤 异常 異常 超时 无法 無法 断开 拒绝 重试 重試
    重连 重新 エラー リトライ 再試行 再接続 실패 오류 에러 재시도 재연결"""
STEMS = _STEMS.split()

_NETWORK = (
    r"<E(CONN\w+|TIMEDOUT|NOTFOUND|AI_AGAIN|PIPE|(HOST|NET)UNREACH)>|net::ERR_|hang up"
    r"|connection.{0,30}(refused|reset|closed|lost|abort|broken)|lost connection|unreachable"
    r"|timed out|time-?out(error|exception|:| after| while| waiting| exceeded| of| expired)"
    r"|(read|connect\w*|request|i/o|gateway|socket) ?time-?out|deadline exceeded"
    r"|too many requests|rate.?limit\w* (exceeded|hit|reached)|rate.?limited|bad gateway"
    r"|service unavailable|<unauthori[sz]ed>|<forbidden>|<conflict:"
    r"|(session|token).{0,12}(invalid|expired)|超时|断开"
)
_FAILED = (
    r"error>|<err>|<fail(s|ed|ure|ing)?>|exception>|<(refused|rejected|denied|unavailable)>"
    r"|<(unable to|cannot|can't|could not|couldn't)>|<not (available|reachable|responding)"
    r"|<(erro|erreur|errore|fehler|fall[oó]|falh(a|ou)|gagal|hata)|échec|échou|fehlgeschlagen"
    r"|lỗi|błąd|ошибк|не удал|помилк|失败|失敗|错误|錯誤|异常|異常"
    r"|无法|無法|拒绝|エラー|실패|오류|에러"
)
_RETRIES = (
    r"<re-?try(ing)?>|<re-?connect(ing|ion)?>|<(try|trying|tried) again>|<backing off>"
    r"|<restarting (the )?(consumer|connection|polling|stream)|<attempt[ #:=]*[0-9]"
    r"|<(reintent|nouvelle tentative|tentando novamente|tentativa|erneuter versuch|mencoba ulang)"
    r"|повтор|重试|重試|重连|重新连接|リトライ|再試行|再接続|재시도|재연결"
)
_CALLS = (
    r"connect|conex|verbind|koneksi|socket|<https?>|http[a-z]*(error|exception)|://|request"
    r"|<(fetch|send|poll|download|upload|sync|ping|dial|call|publish|subscrib|regist|login|auth)"
    r"|api>|<api|rpc|<(url|dns|ssl|tls|tcp|smtp|imap|ldap|mqtt|amqp)|<host>|network|proxy|gateway"
    r"|upstream|<server>|endpoint|webhook|heart.?beat|health|broker|updates"
    r"|<status.{0,8}[45][0-9]{2}>"
    r"|database|sql|redis|kafka|rabbit|mongo|axios|подключ|соедин|запрос|отправ|получ|сет[ьие]"
    r"|连接|連接|連線|请求|請求|获取|发送|调用|接口|接続|リクエスト|연결|요청|호출"
)
_HARMLESS = (
    r".*(deprecat|will be removed|futurewarning).*"
    r"|<(0|no|zero|without) (errors?|fail\w*|exceptions?)>"
    r"|<\w*(errors?|err|fail\w*|exceptions?)[\"']?[:= ]+(0|null|none|nil|false|undefined|\[\]|\"\")"
    r"([^.\w]|$)|<\w*(retry|timeout|reconnect)\w*[\"']?[:=] ?\w+|(失败|错误)\W*0"
)
_SEVERE = r"ERROR|ERR|ERRO|FATAL|CRITICAL|CRIT|SEVERE"
_LEVEL = rf"{_SEVERE}|WARNING|WARN|WRN|INFO|INF|NOTICE|DEBUG|DBG|TRACE|LOG"
_SEPARATORS = r"[\s\]):|,-]*"
_PREFIX = (
    rf"^(?:.{{0,90}}?{_B}(?:{_LEVEL}){_B}(?:/[\w-]+)?|.{{0,20}}?[\[|] ?(?i:{_LEVEL}) *[\]|]"
    rf"|\W*(?i:{_LEVEL}):|.{{0,40}}?(?:lvl|level)=\w+ msg=)?{_SEPARATORS}"
    # Process ids, threads and loggers. An exception's name has a colon straight after it.
    r"(?:(?:[0-9]+ --- |\[[^\]]{0,70}\]:?|\([\w :.-]{1,40}\)"
    r"|[\w$]+(?:[.:][\w$<>]+)+(?: +[:|-] |\s{2})|[\w.]+ +[|-] )\s*)*"
)
_REASON = r"(?m)^[^\n]{0,24}?(?:[\w.$]*(?:Error|Exception|Timeout)[\w$]*[: ]|Caused by: )[^\n]*"

_UNIT = r"(?:ms|millisecond|s|sec|second|m|min|minute)s?"
ATTEMPT = (
    rf"(?i){_B}(?:attempts?|try|tries|tryings|retry|retries|intento|tentativ[ae]|versuch)"
    rf"(?: number| count)?[ #:=(]*([0-9]{{1,9}})(?:[^0-9.a-z ]|\.?$|\.[^0-9]| [^ms0-9])"
    r"|\(([0-9]{1,9})/[0-9]+\)|(?:第|попытка) ?([0-9]{1,9})"
)
WAIT = rf"(?i){_B}(?:in|after|for|waiting|wait|sleeping|delay)[ :=]+"
WAIT += rf"([0-9]+(?:\.[0-9]+)?) ?({_UNIT}){_B}"
_URL = r"https?://[^\s\"'<>|\\]*[^\s\"'<>|\\.,:;)}\]]"
SUBJECT = (
    r"https?://[^\s\"'<>|\\?,]+|\s/[\w.~%@-]+(?:/[\w.~%@:-]+)*"
    rf"|(?i:{_B}(?:for|job|task|item|user|order|page|chat|message|file|record|product|video|row)"
    r"[ _]?(?:id)?[ #:='\"]+[\w-]*[0-9][\w-]*)(?:[ :,'\"]|$)"
)
"""What a sentence is about, where that tells one piece of work from another."""


def body(line: pl.Expr) -> pl.Expr:
    """Without the level, thread and logger that come before the sentence."""
    return line.str.replace(_PREFIX, "").str.strip_chars()


def reason(continuation: pl.Expr) -> pl.Expr:
    """Of the lines after a message, the one that says most: a traceback's last error."""
    network, trouble = _any(_NETWORK), _any(_FAILED, _RETRIES)
    error = continuation.str.extract_all(_REASON).list.last()
    return pl.coalesce(
        pl.when(error.str.contains(network)).then(error),
        continuation.str.extract(f"(?m)^(.*{network}.*)"),
        error,
        continuation.str.extract(rf"^\s*(.*{trouble}.*)"),
    ).str.strip_chars()


def meaning(line: pl.Expr, sentence: pl.Expr) -> dict[str, pl.Expr]:
    """Whether a line `fails`, `retries` and speaks of a `call`. `line` includes its level."""
    words = sentence.str.replace_all(_any(_HARMLESS), " ")
    severe = line.str.contains(rf"^.{{0,90}}?{_B}(?:{_SEVERE}){_B}|^\W*(?i:{_SEVERE}){_B}")
    network = words.str.contains(_any(_NETWORK))
    prose = words.str.replace_all(r"https?://\S+|\s/\S+", " ")
    return {
        "fails": network | prose.str.contains(_any(_FAILED)) | (severe & (words == sentence)),
        "retries": prose.str.contains(_any(_RETRIES)),
        "call": network | words.str.contains(_any(_CALLS)),
    }


class Call(NamedTuple):
    method: str | None
    url: str | None
    status: int | None
    outcome: Outcome


_METHOD = r"\b(GET|HEAD|POST|PUT|PATCH|DELETE)\b"
_POOL = re.compile(r"(HTTPS?)ConnectionPool\(host='([^']+)', port=(\d+)\).*?with url: (/\S*)")
_PATH = re.compile(rf"(?:{_METHOD}|\burl[:=]|\bpath[:=]|error:|\bfor|\bto) ?\"?(/\w[^\s\"',)]*)")
_STATUS = re.compile(
    r"(?i)(?:\bHTTP(?:/[\d.]+| error)?|status(?:.?code)?|\bcode|error|returned|response|\bgot)"
    r"[\s:='\"(\[]{1,4}([45]\d\d)\b(?![.:]\d| ?ms)"
    r"|(?<![.:\d])\b([45]\d\d)[ :,]+\(?(?:client error|server error|bad |unauth|forbid|not found"
    r"|conflict|too many|internal|service un|gateway)"
)


def call_in(sentence: str) -> Call:
    """What a sentence says of the call that failed. The URL is not masked."""
    url = None
    if pool := _POOL.search(sentence):
        url = f"{pool[1].lower()}://{pool[2]}:{pool[3]}{pool[4]}"
    else:
        # An error often ends with a link to its own documentation.
        links = (found[0] for found in re.finditer(_URL, sentence))
        url = next((it for it in links if not re.search(r"(?i)docs?\b|sqlalche|mozilla", it)), None)
    if url is None and (path := _PATH.search(sentence)):
        url = path[2].rstrip(".:")
    method, code = re.search(_METHOD, sentence), _STATUS.search(sentence)
    status = int(code[1] or code[2]) if code else None
    outcome = logged_outcome_of(status) if status else Outcome.UNEXPECTED
    return Call(method[1] if method else None, url, status, outcome)
