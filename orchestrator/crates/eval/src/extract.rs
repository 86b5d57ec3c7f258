//! Extracts code from a chat model's Markdown.

use std::sync::LazyLock;

use regex::Regex;

/// A `CodeBlock` is the content of one pair of fences.
struct CodeBlock<'a> {
    /// This is the word after the opening fence, which usually names a language.
    tag: &'a str,
    code: String,
}

/// This matches a line that opens a block, and captures its indent, its fence and its tag. Models also put a fence at
/// the end of a sentence, or after an XML tag.
static OPENING_FENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([ \t]*)(`{3,}|~{3,})[ \t]*([^`\s]*)[^`]*$|()(`{3,})([\w+#]+)\s*$")
        .expect("the pattern is fixed")
});

/// Returns what comes before the fence, if this line closes the block.
fn text_before_closing_fence<'a>(line: &'a str, fence: &str) -> Option<&'a str> {
    let (before, after) = line.split_once(fence)?;
    let after = after.trim_start_matches(['`', '~']).trim();
    (after.is_empty() || after.starts_with("</")).then_some(before)
}

fn code_blocks(text: &str) -> Vec<CodeBlock<'_>> {
    let mut blocks: Vec<CodeBlock> = Vec::new();
    let mut open_fence = None;
    for line in text.split_inclusive('\n') {
        if let (Some((fence, indent)), Some(block)) = (open_fence, blocks.last_mut()) {
            let line = line.strip_prefix(indent).unwrap_or(line);
            let Some(last_line) = text_before_closing_fence(line, fence) else {
                block.code += line;
                continue;
            };
            if !last_line.trim().is_empty() {
                block.code += last_line;
                block.code.push('\n');
            }
            open_fence = None;
        } else if let Some((_, [indent, fence, tag])) =
            OPENING_FENCE.captures(line).map(|found| found.extract())
        {
            open_fence = Some((fence, indent));
            blocks.push(CodeBlock { tag, code: String::new() });
        }
    }
    blocks
}

/// Returns the code before the first fence, if the prompt opened the block and that fence therefore closes it.
fn block_opened_by_prompt(answer: &str) -> Option<&str> {
    let (code, rest) = answer.split_once("```")?;
    let first = code.lines().find(|line| !line.trim().is_empty())?;
    let is_code = ["  ", "\t", "def ", "class ", "import ", "from ", "#include", "@"]
        .iter()
        .any(|start| first.starts_with(start));
    (is_code && rest.lines().next().is_none_or(|tag| tag.trim().is_empty())).then_some(code)
}

/// Returns the code block that is most likely the model's answer, or `None` if `text` has no block.
///
/// The candidates are the blocks that are tagged with the language or, if there are none, the untagged blocks. A
/// model's last block is often an example of use, so `hints` lists texts that mark the answer, the best first. The last
/// candidate that has the best hint wins. Without a hint, the last tagged or the first untagged candidate wins.
pub fn extract_code(text: &str, is_language: impl Fn(&str) -> bool, hints: &[String]) -> Option<String> {
    let answer = text.rsplit_once("</think>").map_or(text, |(_, answer)| answer);
    if let Some(code) = block_opened_by_prompt(answer) {
        return Some(code.into());
    }
    let blocks = code_blocks(answer);
    let tagged: Vec<_> = blocks.iter().filter(|block| is_language(block.tag)).collect();
    let candidates =
        if tagged.is_empty() { blocks.iter().filter(|block| block.tag.is_empty()).collect() } else { tagged };
    let hinted = hints.iter().find_map(|hint| candidates.iter().rfind(|block| block.code.contains(hint)));
    // Untagged blocks after the first are mostly output.
    let chosen =
        hinted.or(candidates.iter().rfind(|block| !block.tag.is_empty())).or(candidates.first()).copied();
    chosen.or(blocks.first()).map(|block| block.code.clone())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_answer_is_found_among_the_prose() {
        for (text, code) in [
            ("def f(): pass", None),
            ("Here:\n```python\ndef f(): 1\n```\nUse:\n```python\nf()\n```", Some("def f(): 1\n")),
            ("```python\nx\n```\n```bash\nrun\n```\n```python\ny\n```", Some("y\n")),
            ("```\nx\n```\nprints\n```\n1\n```", Some("x\n")),
            ("<think>\n```python\ndef f(): 0\n```\n</think>\n```python\r\ny\r\n```\r\n", Some("y\r\n")),
            ("1. Do:\n   ```python\n   if x:\n       y\n   ```", Some("if x:\n    y\n")),
            ("````python\ns = `\n```\n`\n````", Some("s = `\n```\n`\n")),
            ("```python\ndef g(): 1\n```\n```python\ng()\n```", Some("def g(): 1\n")),
            ("Here it is: ```python\nx\n```", Some("x\n")),
            ("<answer>```python\nx\n```</answer>", Some("x\n")),
            ("```python\nx\ny```\nDone.", Some("x\ny\n")),
            ("```python\nx = '```' + y\n```", Some("x = '```' + y\n")),
            ("\ndef f(): 1\n```\nUse:\n```python\nf()\n```", Some("\ndef f(): 1\n")),
            ("```python\ncut short", Some("cut short")),
            ("    return 1\n```\nDone.", Some("    return 1\n")),
        ] {
            assert_eq!(
                super::extract_code(text, |tag| tag == "python", &["def f(".into(), "def ".into()])
                    .as_deref(),
                code,
                "{text:?}"
            );
        }
    }
}
