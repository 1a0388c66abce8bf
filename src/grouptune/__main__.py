from grouptune.commands import app

app(prog_name="grouptune")
