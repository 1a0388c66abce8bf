from grouptune.cli import app

app(prog_name="grouptune")
