KEY = "sesame"
REPLY = "<img src=x onerror=alert(1)><b>é</b>"
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
