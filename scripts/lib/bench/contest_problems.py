"""This module has small contest problems, with solutions as a model writes them, and makes cases for them."""

import contextlib
import io
import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock


class Exercise(NamedTuple):
    """An `Exercise` is a solution in Python, with a way to draw one case for it."""

    solution: str
    # This returns the lines of a program's input, each as a list of words, or else a function's arguments.
    draw: Callable[[random.Random], list[Any]]

    @property
    def is_function(self) -> bool:
        """Returns whether a case calls a method, as on LeetCode, and does not feed standard input."""
        return "class Solution" in self.solution

    def cases(self, rng: random.Random, count: int) -> list[dict[str, str]]:
        """Returns cases as LiveCodeBench writes them. Their outputs are the solution's, from this process."""
        code = compile("from typing import List\n" + self.solution, "solution", "exec")
        cases = []
        for _ in range(count):
            drawn = self.draw(rng)
            names: dict[str, Any] = {"__name__": "__main__"}
            if self.is_function:
                text = "\n".join(map(json.dumps, drawn))
                exec(code, names)
                [method] = (name for name in vars(names["Solution"]) if not name.startswith("_"))
                output = json.dumps(getattr(names["Solution"](), method)(*drawn))
            else:
                text = "".join(" ".join(map(str, line)) + "\n" for line in drawn)
                with mock.patch("sys.stdin", io.StringIO(text)):
                    with contextlib.redirect_stdout(io.StringIO()) as printed:
                        exec(code, names)
                output = printed.getvalue()
            cases.append({"input": text, "output": output})
        return cases


def _numbers(rng: random.Random, low: int, high: int) -> list[int]:
    return [rng.randint(low, high) for _ in range(rng.randint(2, 40))]


def _word(rng: random.Random, letters: str) -> str:
    return "".join(rng.choices(letters, k=rng.randint(1, 30)))


def _array(rng: random.Random) -> list[Any]:
    numbers = _numbers(rng, -1000, 1000)
    return [[len(numbers)], numbers]


def _pairs(rng: random.Random) -> list[Any]:
    size, count = rng.randint(2, 20), rng.randint(1, 20)
    return [[size, count], *([rng.randint(1, size), rng.randint(1, size)] for _ in range(count))]


def _grid(rng: random.Random) -> list[Any]:
    height, width = rng.randint(2, 8), rng.randint(2, 8)
    return [[height, width], *(["".join(rng.choices("....#", k=width))] for _ in range(height))]


# Three in five read standard input. The name of a function's exercise is that of its method.
EXERCISES = {
    "best_subarray": Exercise(
        """n = int(input())
a = list(map(int, input().split()))
best = current = a[0]
for x in a[1:]:
    current = max(x, current + x)
    best = max(best, current)
print(best)
""",
        _array,
    ),
    "countPairs": Exercise(
        """from collections import defaultdict

class Solution:
    def countPairs(self, nums: List[int], target: int) -> int:
        seen = defaultdict(int)
        pairs = 0
        for x in nums:
            pairs += seen[target - x]
            seen[x] += 1
        return pairs
""",
        lambda rng: [_numbers(rng, 0, 20), rng.randint(0, 40)],
    ),
    "components": Exercise(
        """import sys

def main():
    data = sys.stdin.read().split()
    n, m = int(data[0]), int(data[1])
    parent = list(range(n + 1))

    def find(x):
        while parent[x] != x:
            parent[x] = parent[parent[x]]
            x = parent[x]
        return x

    for i in range(m):
        parent[find(int(data[2 + 2 * i]))] = find(int(data[3 + 2 * i]))
    print(len({find(v) for v in range(1, n + 1)}))

if __name__ == "__main__":
    main()
""",
        _pairs,
    ),
    "longestUnique": Exercise(
        """class Solution:
    def longestUnique(self, s: str) -> int:
        last = {}
        start = best = 0
        for i, c in enumerate(s):
            if last.get(c, -1) >= start:
                start = last[c] + 1
            last[c] = i
            best = max(best, i - start + 1)
        return best
""",
        lambda rng: [_word(rng, "abcdefgh")],
    ),
    "maze": Exercise(
        """from collections import deque

h, w = map(int, input().split())
grid = [input() for _ in range(h)]
dist = [[-1] * w for _ in range(h)]
dist[0][0] = 0
queue = deque([(0, 0)])
while queue:
    r, c = queue.popleft()
    for nr, nc in ((r + 1, c), (r - 1, c), (r, c + 1), (r, c - 1)):
        if 0 <= nr < h and 0 <= nc < w and grid[nr][nc] == "." and dist[nr][nc] < 0:
            dist[nr][nc] = dist[r][c] + 1
            queue.append((nr, nc))
print(dist[-1][-1])
""",
        _grid,
    ),
    "rising": Exercise(
        """import sys
from bisect import bisect_left

def solve():
    input = sys.stdin.readline
    n = int(input())
    tails = []
    for x in map(int, input().split()):
        i = bisect_left(tails, x)
        tails[i:i + 1] = [x]
    print(len(tails))

solve()
""",
        _array,
    ),
    "nextGreater": Exercise(
        """class Solution:
    def nextGreater(self, nums: List[int]) -> List[int]:
        answer = [-1] * len(nums)
        stack = []
        for i, x in enumerate(nums):
            while stack and nums[stack[-1]] < x:
                answer[stack.pop()] = x
            stack.append(i)
        return answer
""",
        lambda rng: [_numbers(rng, 0, 100)],
    ),
    "palindrome": Exercise(
        """from collections import Counter

s = input().strip()
odd = sum(count % 2 for count in Counter(s).values())
print("Yes" if odd <= 1 else "No")
""",
        lambda rng: [[_word(rng, "abc")]],
    ),
    "minCost": Exercise(
        """import heapq

class Solution:
    def minCost(self, sticks: List[int]) -> int:
        heapq.heapify(sticks)
        total = 0
        while len(sticks) > 1:
            joined = heapq.heappop(sticks) + heapq.heappop(sticks)
            total += joined
            heapq.heappush(sticks, joined)
        return total
""",
        lambda rng: [_numbers(rng, 1, 1000)],
    ),
    "fractions": Exercise(
        """import math

n, q = map(int, input().split())
for _ in range(q):
    a, b = map(int, input().split())
    g = math.gcd(a, b)
    print(a // g, b // g)
""",
        _pairs,
    ),
}

_CPP_START = "#include <bits/stdc++.h>\nusing namespace std;\n\n"
# These solve the exercises of the same names.
CPP_SOLUTIONS = {
    "best_subarray": _CPP_START
    + """int main() {
    int n;
    cin >> n;
    vector<long long> a(n);
    for (auto &x : a) cin >> x;
    long long best = a[0], current = 0;
    for (auto x : a) {
        current = max(x, current + x);
        best = max(best, current);
    }
    cout << best << endl;
}
""",
    "components": _CPP_START
    + """int parent[200005];
int root(int x) { return parent[x] == x ? x : parent[x] = root(parent[x]); }

int main() {
    ios::sync_with_stdio(false);
    cin.tie(nullptr);
    int n, m;
    cin >> n >> m;
    iota(parent, parent + n + 1, 0);
    while (m--) {
        int u, v;
        cin >> u >> v;
        u = root(u), v = root(v);
        if (u != v) parent[u] = v, n--;
    }
    cout << n << "\\n";
}
""",
    "palindrome": _CPP_START
    + """int main() {
    string s;
    cin >> s;
    map<char, int> counts;
    for (char c : s) counts[c]++;
    int odd = 0;
    for (auto [c, count] : counts) odd += count % 2;
    puts(odd <= 1 ? "Yes" : "No");
}
""",
    "fractions": _CPP_START
    + """int main() {
    int n, q;
    scanf("%d %d", &n, &q);
    while (q--) {
        int a, b;
        scanf("%d %d", &a, &b);
        printf("%d %d\\n", a / gcd(a, b), b / gcd(a, b));
    }
}
""",
}
