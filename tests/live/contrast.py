"""Holds a page to WCAG AA's contrast, and to the width of its window."""

LOWEST_CONTRAST = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const linear = value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
  const luminance = colour =>
    [0.2126, 0.7152, 0.0722].reduce((sum, w, n) => sum + w * linear(channels(colour)[n] / 255), 0);
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  const withText = [...document.body.querySelectorAll(":not(script)")]
    .filter(one => one.checkVisibility() && one.textContent.trim());
  return Math.min(...withText.map(one => {
    const both = [getComputedStyle(one).color, behind(one)].map(colour => luminance(colour) + 0.05);
    return Math.max(...both) / Math.min(...both);
  }));
}"""


async def assert_readable(page):
    assert 4.5 <= await page.evaluate(LOWEST_CONTRAST) <= 21
    assert await page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('div')].every(one => one.scrollWidth <= innerWidth)"
    )
