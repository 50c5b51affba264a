show(document.querySelector("main"), heading(), findings(), charts(), time(), rows(), appendix());
