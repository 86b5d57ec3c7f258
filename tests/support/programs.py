"""For each language, one program that does what its input says, and one that cannot be compiled or parsed.

There is also one that uses a given amount of CPU time.
"""

C = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(void) {
    char word[99];
    if (scanf("%98s", word) != 1) return 9;
    if (!strcmp(word, "fail")) { fputs("boom\n", stderr); return 3; }
    if (!strcmp(word, "spin")) for (volatile int i = 0;; i = 1);
    if (!strcmp(word, "grow")) for (;;) { char *volatile p = (char *)malloc(1 << 20); memset(p, 1, 1 << 20); }
    printf("hello %s\n", word);
}
"""

JAVASCRIPT = """
const word = require('fs').readFileSync(0, 'utf8').trim(), kept = [];
if (word === 'fail') throw new Error('boom');
while (word === 'spin');
while (word === 'grow') kept.push(new Array(1 << 17).fill(1.5));
console.log(`hello ${word}`);
"""

PYTHON = """
word, kept = input(), []
assert word != 'fail', 'boom'
while word == 'spin': pass
while word == 'grow': kept.append(b'x' * 2**20)
print('hello', word)
"""

OBEDIENT = {
    "python": PYTHON,
    "bash": """read -r word
case $word in fail) echo boom >&2; exit 3;; spin) while :; do :; done;; grow) tail /dev/zero;; esac
echo hello "$word"
""",
    "javascript": JAVASCRIPT,
    "typescript": "import * as os from 'os';\nconst name: string = os.EOL;"
    + JAVASCRIPT.replace("kept =", "kept: number[][] ="),
    "c": C,
    "cpp": f"#include <bits/stdc++.h>\nstd::map<int, std::string> unused;{C}",
    "go": """package main
import ("bytes"; "fmt")
func main() {
    var word string
    var kept [][]byte
    fmt.Scan(&word)
    if word == "fail" { panic("boom") }
    for word == "spin" {}
    for word == "grow" { kept = append(kept, bytes.Repeat([]byte{1}, 1 << 20)) }
    fmt.Println("hello", word)
}""",
    "rust": """fn main() {
    let (text, mut kept) = (std::io::read_to_string(std::io::stdin()).unwrap(), Vec::new());
    match text.trim() {
        "fail" => panic!("boom"),
        "spin" => loop {},
        "grow" => loop { kept.push(std::hint::black_box(vec![1u8; 1 << 20])) },
        word => println!("hello {word}"),
    }
}""",
    "java": """import java.util.*;
public class Solution {
    public static void main(String[] args) {
        String word = new Scanner(System.in).next();
        List<byte[]> kept = new ArrayList<>();
        if (word.equals("fail")) throw new IllegalStateException("boom");
        while (word.equals("spin"));
        while (word.equals("grow")) kept.add(new byte[1 << 20]);
        System.out.println("hello " + word);
    }
}""",
    "ruby": """word, kept = gets.strip, []
raise 'boom' if word == 'fail'
nil while word == 'spin'
kept << 'x' * 2**20 while word == 'grow'
puts "hello #{word}"
""",
    "r": """word <- readLines(file('stdin'), encoding = 'UTF-8'); kept <- list()
if (word == 'fail') stop('boom')
while (word == 'spin') {}
while (word == 'grow') kept[[length(kept) + 1]] <- rep(1.5, 2^20)
cat('hello ', word, '\\n', sep = '')
""",
    "sql": """CREATE TABLE input(word);
.import /dev/stdin input
CREATE VIEW endless AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n;
SELECT json_extract('{}', 'boom') FROM input WHERE word = 'fail';
SELECT (SELECT max(i) FROM endless) FROM input WHERE word = 'spin';
CREATE TABLE kept AS
  SELECT zeroblob(1000000) FROM endless LIMIT (SELECT -(word = 'grow') FROM input);
SELECT 'hello ' || word FROM input;
""",
}

COMPILED = {"typescript", "c", "cpp", "go", "rust", "java"}


def spin(server, seconds):
    """Returns Python that computes until the server has charged it this much CPU time."""
    if server.tier != "vm":
        return f"import time\nwhile time.process_time() < {seconds}: pass"
    # A guest's own CPU clock includes its wait for the host's CPUs, which `cpu_ms` leaves out. That
    # wait is counted in ticks, so the loop runs a few of them longer.
    return f"""import time
def charged():
    with open("/proc/stat") as stat:
        return time.process_time() - int(stat.readline().split()[8]) / 100
end = charged() + {seconds} + 0.05
while charged() < end: pass"""
