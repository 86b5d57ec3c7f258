// What an agent builder does with E2B's own npm packages.
import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'
import { Sandbox as Plain } from 'e2b'

const box = await Sandbox.create({ envs: { A: 'a' }, metadata: { from: 'node' } })
assert.equal((await box.commands.run('echo $A; whoami', { user: 'root' })).stdout, 'a\nroot\n')
await assert.rejects(box.commands.run('exit 3'), { exitCode: 3 })
await assert.rejects(box.commands.run('sleep 60', { timeoutMs: 300 }), { name: 'TimeoutError' })

let shown = ''
const terminal = await box.pty.create({ cols: 99, rows: 30, onData: (bytes) => (shown += Buffer.from(bytes)) })
await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(shown, /30 99/)

let notice
const noticed = new Promise((resolve) => (notice = resolve))
const watch = await box.files.watchDir('/home/user', notice)
await box.files.write([{ path: 'a', data: 'one' }, { path: 'deep/b', data: new Blob(['two']) }])
assert.equal((await noticed).name, 'a')
await watch.stop()
assert.deepEqual((await box.files.list('deep')).map((entry) => [entry.name, entry.size]), [['b', 3]])
assert.equal(await (await fetch(await box.downloadUrl('deep/b'))).text(), 'two')

await box.runCode('x = 20')
assert.equal((await box.runCode('x + 1')).text, '21')
assert.equal((await box.runCode('1 / 0')).error.name, 'ZeroDivisionError')
const context = await box.createCodeContext({ language: 'javascript' })
assert.deepEqual((await box.runCode('console.log(1)', { context })).logs.stdout, ['1\n'])

const [listed] = await Sandbox.list({ query: { metadata: { from: 'node' } } }).nextItems()
assert.equal(listed.sandboxId, box.sandboxId)
await box.kill()
assert.equal(await box.isRunning(), false)

const plain = await Plain.create()
await plain.files.write('kept', 'yes')
await plain.pause()
assert.equal(await (await Plain.connect(plain.sandboxId)).files.read('kept'), 'yes')
await plain.kill()
console.log('done')
